"""Generated tokens per second, beside transformers. It downloads the models.

python -m benchmarks.generate
python -m benchmarks.generate gpt2 --batch 1 8 --prompt 256 --tokens 128 --sample
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Table
from nnlib.models import generate, load_pretrained

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
_ROUNDS = 3


def generators(name: str, count: int, sample: bool) -> dict[str, Callable[[np.ndarray], Any]]:
    model, options = load_pretrained(name), dict[str, Any](_SAMPLING if sample else {})
    sides = {"nnlib": lambda prompt: generate(model, prompt, count, rng=0, **options)}
    if (torch := harness.optional("torch")) and (transformers := harness.optional("transformers")):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        theirs.generation_config.eos_token_id = None  # so that both sides make every token

        def run(prompt: np.ndarray) -> Any:
            ids = torch.from_numpy(prompt)
            mask = torch.ones_like(ids)
            return theirs.generate(
                ids, attention_mask=mask, max_new_tokens=count, do_sample=sample, **options
            )

        sides["transformers"] = run
    return sides


def measure(options: argparse.Namespace) -> list[Table]:
    rates = Table(
        "Text generation",
        f"{options.tokens} {'sampled' if options.sample else 'greedy'} tokens after a prompt of {options.prompt}, "
        "in float32 with a cache. The time includes the prompt's pass.",
        against={"transformers": ["transformers"]},
        unit="tokens/s",
        higher_is_better=True,
    )
    first = Table("First call of generate", "The same calls, with nnlib's tracing and compilation.")
    for model in options.models:
        sides = generators(MODELS[model], options.tokens, options.sample)
        for batch in options.batch:
            prompt = np.random.default_rng(0).integers(0, 40_000, (batch, options.prompt))
            calls = {side: functools.partial(run, prompt) for side, run in sides.items()}
            cold, *rounds = [
                {s: harness.time_calls(call) for s, call in calls.items()} for _ in range(1 + _ROUNDS)
            ]
            case = f"{MODELS[model].partition('/')[2]}, batch {batch}"
            first.rows[case] = {side: [seconds] for side, seconds in cold.items()}
            rates.rows[case] = {
                side: [batch * options.tokens / times[side] for times in rounds] for side in calls
            }
    return [rates, first]


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=" or ".join(MODELS))
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--prompt", type=int, default=20, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=32, help="tokens to generate")
    parser.add_argument("--sample", action="store_true", help=f"sample with {_SAMPLING}")
    options = parser.parse_args()
    harness.report("generate", measure(options), save=options.save)


if __name__ == "__main__":
    main()
