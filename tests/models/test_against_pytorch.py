import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn
from nnlib.models import GPT2, Llama, ResNet, generate, load_pretrained
from nnlib.models.families import resnet_key
from tests.models.oracles import peers, randomised, torch_resnet

forward = jax.jit(lambda model, x: model(x))


def assert_same_language_model(ours, theirs, tokens, count, atol):
    torch, _ = peers()
    ids = torch.tensor(tokens)
    with torch.no_grad():
        np.testing.assert_allclose(forward(ours, np.array(tokens)), theirs(ids).logits, atol=atol, rtol=0)
    theirs.generation_config.eos_token_id = None
    greedy = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    np.testing.assert_array_equal(generate(ours, tokens, count), greedy)


def tiny_gpt2(transformers):
    sizes = dict(vocab_size=40, n_embd=8, n_layer=2, n_head=2, n_positions=32, n_inner=8)
    config = transformers.GPT2Config(**sizes, layer_norm_epsilon=0.01, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def tiny_llama(transformers):
    sizes = dict(vocab_size=40, hidden_size=8, intermediate_size=8, num_hidden_layers=2, head_dim=4)
    options = dict(num_attention_heads=4, num_key_value_heads=2, rope_theta=50.0, rms_norm_eps=0.01)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **options))


@pytest.mark.parametrize(("build", "family"), [(tiny_gpt2, GPT2), (tiny_llama, Llama)])
def test_a_tiny_language_model_in_split_files_matches_transformers(tmp_path, build, family):
    theirs = randomised(build(peers()[1]))
    theirs.save_pretrained(tmp_path, max_shard_size=2000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    ours = load_pretrained(tmp_path)
    assert type(ours) is family
    assert not any(module.training for module in nn.modules(ours).values())
    assert_same_language_model(ours, theirs, [[3, 9, 27, 1, 5], [8, 8, 2, 39, 0]], 8, atol=1e-5)


@pytest.mark.parametrize("bottleneck", [False, True])
def test_a_tiny_resnet_matches_pytorch(bottleneck):
    torch = pytest.importorskip("torch")
    theirs = randomised(torch_resnet((2, 1), bottleneck, 4, 5))
    ours = jax.eval_shape(lambda: ResNet(5, depths=(2, 1), bottleneck=bottleneck, width=4, key=0))
    ours = nn.eval_mode(nn.from_torch(ours, theirs.state_dict(), rename=resnet_key))
    x = np.random.default_rng(0).normal(size=(2, 16, 20, 3)).astype(np.float32)
    expected = theirs(torch.from_numpy(x).movedim(-1, 1)).detach()
    np.testing.assert_allclose(forward(ours, x), expected, atol=1e-5)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("openai-community/gpt2", [[464, 3139, 286, 4881, 318, 257]]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", [[504, 3575, 282, 4649, 314, 253]]),
    ],
)
def test_a_published_language_model_matches_transformers(name, tokens):
    torch, transformers = peers()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_same_language_model(load_pretrained(name), theirs, tokens, 12, atol=1e-3)


@pytest.mark.hub
def test_a_published_resnet_matches_pytorch():
    torch, hub = pytest.importorskip("torch"), pytest.importorskip("huggingface_hub")
    from safetensors.torch import load_file

    name, theirs = "timm/resnet18.a1_in1k", torch_resnet((2, 2, 2, 2), False, 64, 1000)
    theirs.load_state_dict(load_file(hub.hf_hub_download(name, "model.safetensors")))
    x = np.random.default_rng(0).normal(size=(1, 224, 224, 3)).astype(np.float32)
    expected = theirs(torch.from_numpy(x).movedim(-1, 1)).detach()
    np.testing.assert_allclose(forward(load_pretrained(name), x), expected, atol=1e-4)
    assert jax.eval_shape(load_pretrained(name, dtype=jnp.bfloat16), x).dtype == jnp.bfloat16
