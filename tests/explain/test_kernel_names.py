import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler.explain.kernels.names import decode_kernel, distinct_labels
from tests.support import DATA, cli_json

# name: library, role, algorithm, dtype, tile, tensor cores
NAMES = {
    "maxwell_scudnn_winograd_128x128_ldg1_ldg4_relu_tile418n_nt":
        ("cuDNN", "convolution", "Winograd", "float32", "128x128", False),
    "volta_scudnn_128x128_stridedB_splitK_small_nn_v1":
        ("cuDNN", "weight gradient", "implicit GEMM", "float32", "128x128", False),
    "turing_fp16_s1688cudnn_fp16_256x128_ldg8_relu_f2f_exp_medium_nhwc_tn_v1":
        ("cuDNN", "forward", "implicit GEMM", "float16", "256x128", True),
    "ampere_sgemm_128x64_nn": ("cuBLAS", "matrix product", "GEMM", "float32", "128x64", False),
    "sm80_xmma_dgrad_implicit_gemm_f32f32_f32f32_f32_nchwkcrs_nchw_tilesize32x32x8_stage3_g1_ffma":
        ("cuDNN", "data gradient", "implicit GEMM", "float32", "32x32x8", False),
    "sm90_xmma_fprop_implicit_gemm_f32f32_tf32f32_f32_tilesize64x64x32_warpgroupsize1x1x1_g1":
        ("cuDNN", "forward", "implicit GEMM", "tf32", "64x64x32", True),
    "cutlass3x_sm100_tensorop_s256x128x16implicit_gemm_fprop_bf16_bf16_f32_256x128x64_dyn_cga":
        ("CUTLASS", "forward", "implicit GEMM", "bfloat16", "256x128x64", True),
    "nvjet_sm100_tst_128x192_64x7_2x1_2cta_v_bz_bias_TNT":
        ("cuBLAS", "matrix product", "GEMM", "bfloat16", "128x192", True),
    "_ZN17cutlass__5x_cudnn6KernelINS_23ImplicitGemmConvolutionINS4_52Conv2dWgradOutput6half_t":
        ("cuDNN", "weight gradient", "implicit GEMM", "float16", None, None),
    "void cudnn::cnn::conv2d_grouped_direct_kernel<false, int, float, __half>(Params)":
        ("cuDNN", "forward", "direct", "float16", None, False),
    "void fft2d_r2c_64x64<float>(float2*)": ("cuDNN", "transform", "FFT", "float32", None, None),
    "void at::native::(anonymous namespace)::conv_depthwise2d_grad_weight_kernel<float>(int)":
        ("ATen", "weight gradient", "depthwise", "float32", None, False),
    "igemm_wrw_gtcx3_nhwc_bf16_bx0_ex1_bt64x64x16_wt16x16x4":
        ("MIOpen", "weight gradient", "implicit GEMM", "bfloat16", "64x64x16", True),
    "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)":
        ("NCCL", "communication", None, "float32", None, None),
    "cudnn_generated_fort_native_sm80_convFwd_pointwise_pointwise_knob_21_128x128x16_4_0":
        ("cuDNN", "forward", None, None, "128x128x16", None),
    "std::enable_if<!(false), void>::type internal::gemvx::kernel<int, float, float>(Params)":
        ("cuBLAS", "matrix product", None, "float32", None, False),
    "fused_add_relu": ("NNC", "elementwise", None, None, None, None),
    "triton_poi_fused_convolution_relu_0": ("Triton", "elementwise", None, None, None, None),
    "void nvfuser_pointwise_f0_c1_r0_g0(Tensor<float>)":
        ("nvFuser", "elementwise", None, None, None, None),
    "fused_moe_kernel": (None,) * 6,
    "void fused_thing<float>(float*)": (None,) * 6,
    "void mine::convolve<float>(cudnnTensorStruct, float*)": (None,) * 6,
}  # fmt: skip


@pytest.mark.parametrize(("name", "expected"), NAMES.items())
def test_names(name, expected):
    info = decode_kernel(name)
    assert (
        info.library,
        info.role,
        info.algorithm,
        info.dtype,
        info.tile,
        info.tensor_cores,
    ) == expected


def test_recorded_time_is_known_and_labels_never_merge():
    for report in cli_json("trace", DATA / "recorded", *DATA.glob("h200_[cr]*"))["traces"]:
        rows = report["rows"]
        assert sum(row["share"] for row in rows if row["library"] and row["role"]) >= 0.98
        assert len({row["label"] for row in rows}) == len(rows)


@given(st.sets(st.lists(st.sampled_from(["k", "<", "(", "void ", " #1", " #2"])).map("".join)))
def test_any_names_get_distinct_labels(names):
    assert len(set(distinct_labels(sorted(names)).values())) == len(names)
