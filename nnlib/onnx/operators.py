"""Classes of ONNX operators."""

PREDICATES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
_ELEMENTWISE = """Add Sub Mul Div Mod Pow Max Min Clip Where Cast Neg Abs Sign Floor Ceil Round Sqrt Reciprocal Exp
    Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Sigmoid Relu PRelu LeakyRelu Elu Gelu
    Softplus Softsign And Or Xor Not BitShift BitwiseAnd BitwiseOr BitwiseXor BitwiseNot"""
ELEMENTWISE = PREDICATES | set(_ELEMENTWISE.split())
RESHAPES = {"Reshape", "Squeeze", "Unsqueeze"}
REDUCTIONS = {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"}
# onnxruntime has no kernel for these on bools, or on some narrow or unsigned integers.
WIDE_ONLY = {"Where", "Max", "Min", "Clip", "Neg", "Pad", "CumSum", "MatMul", "TopK", "ArgMax", "ArgMin"}
WIDE_ONLY |= {"ReduceMax", "ReduceMin", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
