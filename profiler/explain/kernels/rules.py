"""The table that decodes kernel names. The first rule that matches wins.

A pattern is searched in the kernel's function name, without its template and arguments, unless
that name is only a generic wrapper.
"""

from enum import StrEnum
from typing import NamedTuple


class Role(StrEnum):
    """What a kernel does."""

    FORWARD = "forward"
    DATA_GRADIENT = "data gradient"
    WEIGHT_GRADIENT = "weight gradient"
    CONVOLUTION = "convolution"  # The same kernel serves several passes.
    TRANSFORM = "transform"  # It converts into or out of the FFT or Winograd domain.
    MATRIX_PRODUCT = "matrix product"
    LAYOUT_CHANGE = "layout change"
    PADDING = "padding"
    SETUP = "setup"
    NORMALISATION = "normalisation"
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    POOLING = "pooling"
    SAMPLING = "sampling"
    INDEXING = "indexing"
    ATTENTION = "attention"
    COMMUNICATION = "communication"
    COPY = "copy"
    FILL = "fill"


CONV_ROLES = frozenset({Role.FORWARD, Role.DATA_GRADIENT, Role.WEIGHT_GRADIENT, Role.CONVOLUTION})
MATHS_ROLES = CONV_ROLES | {Role.TRANSFORM, Role.MATRIX_PRODUCT}

IMPLICIT_GEMM, GEMM, WINOGRAD, FFT = "implicit GEMM", "GEMM", "Winograd", "FFT"
DIRECT, DEPTHWISE, BANDED = "direct", "depthwise", "banded product"


class Rule(NamedTuple):
    """A pattern for kernel names, and what is known about the kernels that match it."""

    pattern: str
    library: str | None  # LIBRARY_MARKS overrides this.
    role: Role | None  # PASS_MARKS refines the role CONVOLUTION.
    label: str | None = None  # The default is the algorithm, or else the function's name.
    algorithm: str | None = None
    tensor_cores: bool | None = None  # TENSOR_CORE_MARKS overrides this.


_CK = r"(^ck(_tile)?::|^_ZN2ck).*"  # Composable Kernel's names can defeat the demangler.

RULES = [
    Rule(r"^Memcpy|^memcpy\d*|^__amd_rocclr_copy", "runtime", Role.COPY),
    Rule(r"^Memset|^memset\d*|^__amd_rocclr_fill", "runtime", Role.FILL, "memset"),
    Rule(r"^(nccl|rccl)", "NCCL", Role.COMMUNICATION),
    # These are tuning's generated kernels.
    Rule(r"^fuseprof_(rolling|tiled)_convolution", "fuseprof", Role.FORWARD, None, BANDED),
    Rule(r"^fuseprof_general_convolution", "fuseprof", Role.FORWARD, None, IMPLICIT_GEMM),
    Rule(r"^fuseprof_general_conv_weight", "fuseprof", Role.WEIGHT_GRADIENT, None, IMPLICIT_GEMM),
    Rule(r"^fuseprof_pointwise_convolution", "fuseprof", Role.FORWARD, None, GEMM),
    Rule(r"^fuseprof_depthwise_convolution", "fuseprof", Role.FORWARD, None, DEPTHWISE, False),
    Rule(r"^fuseprof_sliding_conv", "fuseprof", Role.WEIGHT_GRADIENT, None, DEPTHWISE, False),
    Rule(r"^fuseprof_diagonal_conv", "fuseprof", Role.WEIGHT_GRADIENT, None, BANDED),
    # These come from code generators.
    Rule(r"^triton_poi_", "Triton", Role.ELEMENTWISE),
    Rule(r"^triton_(red|per)_.*_norm", "Triton", Role.NORMALISATION),
    Rule(r"^triton_(red|per|spl)_", "Triton", Role.REDUCTION),
    Rule(r"^triton_tem_.*convolution", "Triton", Role.CONVOLUTION),
    Rule(r"^triton_tem_.*attention", "Triton", Role.ATTENTION),
    Rule(r"^triton_tem_.*mm(_|$)|^triton_b?mm", "Triton", Role.MATRIX_PRODUCT),
    Rule(r"^triton_", "Triton", None),
    Rule(r"nvfuser_pointwise", "nvFuser", Role.ELEMENTWISE),
    Rule(r"nvfuser_\w*(reduction|persistent)", "nvFuser", Role.REDUCTION),
    Rule(r"nvfuser_|^CudaCodeGen::", "nvFuser", None),
    # NNC's kernels are C functions, so a name with arguments belongs to someone else.
    Rule(r"^fused_(?!.*(moe|kernel|norm|adam|attn|rope|softmax))\w+$", "NNC", Role.ELEMENTWISE),
    # These compute attention.
    Rule(r"^attn_fwd$|^bwd_kernel_(dk_dv|dq|fuse)$", "Triton", Role.ATTENTION),
    Rule(
        r"flash_(fwd|bwd|fprop|bprop)|fmha_|_sdpa_|compute_dot_do_o|convert_dq_",
        None,
        Role.ATTENTION,
    ),
    # These are PyTorch's own kernels.
    Rule(r"conv_depthwise\dd", "ATen", Role.CONVOLUTION, None, DEPTHWISE, False),
    Rule(r"at::native::.*(im2col|col2im|vol2col|vol2im|col2vol)", "ATen", Role.SETUP, None, GEMM),
    Rule(r"at::native::.*(_norm|Norm|Moments|GammaBeta|FusedParams)", "ATen", Role.NORMALISATION),
    Rule(r"softmax_warp_|cunn_\w*SoftMax", "ATen", Role.NORMALISATION),
    Rule(r"at::native::.*(_pool|adaptivemax|adaptiveaverage)", "ATen", Role.POOLING),
    Rule(r"at::native::.*(grid_sampler|upsample)", "ATen", Role.SAMPLING),
    Rule(r"at::native::.*(reflection|replication)_pad", "ATen", Role.COPY),
    Rule(r"CatArrayBatchedCopy", "ATen", Role.COPY, "cat"),
    Rule(r"at::native::.*reduce_kernel|nll_loss|ClassNLLCriterion", "ATen", Role.REDUCTION),
    Rule(r"at::native::.*([iI]ndex(?!$)|scatter|gather|[eE]mbedding)", "ATen", Role.INDEXING),
    Rule(r"at::native::.*(distribution_|dropout)", "ATen", Role.ELEMENTWISE),
    Rule(r"(at::native::.*|^)(elementwise_kernel|multi_tensor_apply)", "ATen", Role.ELEMENTWISE),
    Rule(r"^at(_cuda_detail)?::", "ATen", None),
    # These come from MIOpen, Composable Kernel and rocBLAS.
    Rule(r"^igemm_(fwd|bwd|wrw)", "MIOpen", Role.CONVOLUTION, None, IMPLICIT_GEMM),
    Rule(rf"{_CK}(conv_(fwd|bwd)|bwd_weight)", "MIOpen", Role.CONVOLUTION, None, IMPLICIT_GEMM),
    Rule(rf"{_CK}(Fmha|softmax_gemm)", "CK", Role.ATTENTION, "attention"),
    Rule(rf"{_CK}[gG]emm", "CK", Role.MATRIX_PRODUCT, None, GEMM),
    Rule(rf"{_CK}kernel_(batched_)?elementwise", "CK", Role.ELEMENTWISE),
    Rule(_CK, "CK", None),
    Rule(r"^miopenSp3AsmConv", "MIOpen", Role.CONVOLUTION, None, WINOGRAD),
    Rule(r"^naive_conv_|^MIOpenConv", "MIOpen", Role.CONVOLUTION, None, DIRECT, False),
    Rule(r"^batched_transpose_|^transpose_[NC]{2}HW", "MIOpen", Role.LAYOUT_CHANGE),
    Rule(r"^(Im\dd2Col|Col2Im\dd)", "MIOpen", Role.SETUP, None, GEMM),
    Rule(r"^MIOpenBatchNorm", "MIOpen", Role.NORMALISATION),
    Rule(r"^SubTensorOpWithScalar", "MIOpen", Role.FILL),
    Rule(r"^SubTensorOpWith(Cast|Sub)Tensor", "MIOpen", Role.COPY),
    Rule(r"^Op\ddTensor|^OpTensorFwdBias", "MIOpen", Role.ELEMENTWISE),
    Rule(r"^Cijk_", "rocBLAS", Role.MATRIX_PRODUCT, None, GEMM),
    # These are cuDNN's helper kernels.
    Rule(r"nchwToNhwc", "cuDNN", Role.LAYOUT_CHANGE, "NCHW → NHWC"),
    Rule(r"nhwcToNchw", "cuDNN", Role.LAYOUT_CHANGE, "NHWC → NCHW"),
    Rule(
        r"tensorTransformGeneric|genericTranspose|ToFolded|[fF]olded\w*To",
        "cuDNN",
        Role.LAYOUT_CHANGE,
    ),
    Rule(r"(nhwc|nchw)AddPadding", "cuDNN", Role.PADDING, "pad channels"),
    Rule(r"convertTensor_kernel", "cuDNN", Role.COPY, "convert precision"),
    Rule(r"compute\w*OffsetsKernel|_workspace_kernel|kern_precompute", "cuDNN", Role.SETUP),
    Rule(r"scalePackedTensor|setTensor\dd_kernel", "cuDNN", Role.FILL),
    Rule(r"im2col\w+_kernel", "cuDNN", Role.SETUP, None, GEMM),
    Rule(r"reduce_wgrad|calc_bias_diff", "cuDNN", Role.REDUCTION),
    Rule(r"ReduceSplitK", "CUTLASS", Role.REDUCTION, "split-K reduction"),
    Rule(r"\bbn_(fw|bw)_|cudnn.*batchnorm_|nhwc_batch_norm", "cuDNN", Role.NORMALISATION),
    Rule(r"bilinear_sampler_", "cuDNN", Role.SAMPLING),
    Rule(r"pooling_(fw|bw)_", "cuDNN", Role.POOLING),
    Rule(r"op_(generic_)?tensor_kernel|activation_(fw|bw)_", "cuDNN", Role.ELEMENTWISE),
    # These are cuDNN's convolutions.
    Rule(r"^(DSE::)?\w*fft[123]d_|^DSE::\w*fft|^flip_filter", "cuDNN", Role.TRANSFORM, None, FFT),
    Rule(r"region_transform_ABC|transpose_readWrite", "cuDNN", Role.TRANSFORM, None, FFT),
    Rule(r"pointwise_mult_and_sum_complex", "cuDNN", Role.MATRIX_PRODUCT, None, FFT, False),
    Rule(r"winograd(Forward|Wgrad)|WinogradTiles", "cuDNN", Role.TRANSFORM, None, WINOGRAD),
    Rule(r"winograd", "cuDNN", Role.CONVOLUTION, None, WINOGRAD),
    Rule(
        r"2d_c1_k1|^wgrad2d_shmem|convolveNd_depthwise", "cuDNN", Role.CONVOLUTION, None, DEPTHWISE
    ),
    Rule(r"grouped_direct", "cuDNN", Role.CONVOLUTION, None, DIRECT, False),
    Rule(r"^conv1D_N", "cuDNN", Role.CONVOLUTION),
    Rule(r"explicit_convolve_sgemm", "cuDNN", Role.FORWARD, None, GEMM, False),
    Rule(
        r"convolve\w*_[sd]gemm|convolve_common_engine",
        "cuDNN",
        Role.FORWARD,
        None,
        IMPLICIT_GEMM,
        False,
    ),
    Rule(
        r"[dw]grad\w*_engine|[dw]grad2d_alg", "cuDNN", Role.CONVOLUTION, None, IMPLICIT_GEMM, False
    ),
    Rule(r"first_layer|dgrad_1x1_stride", "cuDNN", Role.CONVOLUTION, None, IMPLICIT_GEMM),
    Rule(r"xmma.*(fprop|[dw]grad)", "cuDNN", Role.CONVOLUTION, None, IMPLICIT_GEMM),
    Rule(
        r"cutlass.*(fprop|[dw]grad|ImplicitGemmConvolution)",
        "CUTLASS",
        Role.CONVOLUTION,
        None,
        IMPLICIT_GEMM,
    ),
    Rule(r"^cudnn_generated_\w*_convFwd", "cuDNN", Role.FORWARD, "generated convolution"),
    Rule(r"_[shi]\d*cudnn_", "cuDNN", Role.CONVOLUTION, None, IMPLICIT_GEMM),
    # These are matrix products.
    Rule(r"splitKreduce_kernel", "cuBLAS", Role.REDUCTION),
    Rule(r"^(cublasLt::)?epilogue::impl::", "cuBLAS", Role.ELEMENTWISE),
    Rule(r"::gemvx::", "cuBLAS", Role.MATRIX_PRODUCT, "gemv", tensor_cores=False),
    Rule(r"cutlass.*[gG]emm", "CUTLASS", Role.MATRIX_PRODUCT, None, GEMM),
    Rule(
        r"^nvjet_|xmma.*gemm|^[sdhcz]gemm|^gem[mv]\w*(_kernel|SN_)",
        "cuBLAS",
        Role.MATRIX_PRODUCT,
        None,
        GEMM,
    ),
    Rule(
        r"^(maxwell|pascal|volta|turing|ampere|hopper)_\w*gemm",
        "cuBLAS",
        Role.MATRIX_PRODUCT,
        None,
        GEMM,
    ),
    Rule(r"^(regular|vector)_fft", "cuFFT", Role.TRANSFORM, None, FFT),
    Rule(r"cudnn|cublas|cutlass", None, None),
]

# A library that builds another's kernel into itself leaves its mark on the name.
LIBRARY_MARKS = [("cudnn", "cuDNN"), ("cublas", "cuBLAS"), ("^cutlass", "CUTLASS")]

PASS_MARKS = [
    (r"[wW]grad|wrw|grad_weight|(bwd|backward)_weight|stridedB_splitK", Role.WEIGHT_GRADIENT),
    (r"[dD]grad|_bwd|backward|stridedB", Role.DATA_GRADIENT),
    (r"winograd", Role.CONVOLUTION),
    (r"[fF]prop|fwd|forward|_relu_|conv2d_", Role.FORWARD),
]

TENSOR_CORE_MARKS = [
    (r"ffma|[sS]imt|_scudnn|(^|_)[sc]gemm|^gemv", False),
    (r"tensorop|tensor\d|[hiwgd]mma|warpgroupsize|^nvjet|[hsi](884|1688|16816|8816|16832)", True),
    (r"_MI\d+x\d|_gtcx|xdl|MmaTensorOp", True),
]

DTYPE_MARKS = {
    "tf32": r"tf32|tfloat32_t",
    "bfloat16": r"bf16|BFloat16|bfloat16|^nvjet_(sm\d+_)?t|^Cijk_\w{4}_\w{4}_B"
    r"|^ck::.*unsigned short",
    "float16": r"(?<![bc])fp?16|c10::Half|__half|half_t|_h(884|1688|16816|gemm)|^nvjet_(sm\d+_)?h"
    r"|^Cijk_\w{4}_\w{4}_H|\b_Float16",
    "float8": r"e4m3|e5m2|_f8_|Float8",
    "complex64": r"cf32|cgemm|complex<float>",
    "float32": r"\bfloat\b|_fp?32|sgemm(?!<)|_scudnn|^Cijk_\w{4}_\w{4}_S",
    "float64": r"\bdouble\b|_fp?64|dgemm(?!<)",
}
