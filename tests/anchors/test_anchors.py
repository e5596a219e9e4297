import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorcore as ac
from anchorcore.anchors import faster_rcnn, per_pixel, points, pyramid, retinanet, ssd, valid_mask
from tests.marks import not_on_jax


@pytest.fixture(scope="module")
def ref(reference):
    return reference("anchors")


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=5e-5)


def remove_padding(ratios):
    return [row[row > 0] for row in ratios]


def create_reference_pyramid(ref, **options):
    sizes = ref["strides"][:, None] * ref["scales"]
    return pyramid(
        ref["image_hw"], sizes=sizes, ratios=ref["ratios"], strides=ref["strides"], **options
    )


@pytest.mark.parametrize(("preset", "name"), [(faster_rcnn, "frcnn"), (retinanet, "retina")])
def test_presets_equal_torchvision_exactly(backend, ref, preset, name):
    anchors = preset(ref["image_hw"], convention="torchvision", like=backend(0.0))
    backend.assert_equal(anchors.boxes, ref[f"{name}_out"])
    assert [list(level.grid) for level in anchors.levels] == ref[f"{name}_grids"].tolist()


def test_torchvision_needs_only_the_grids(ref):
    arguments = {key: ref[f"retina_{key}"] for key in ("sizes", "ratios", "grids")}
    anchors = pyramid(ref["image_hw"], convention="torchvision", **arguments)
    np.testing.assert_array_equal(anchors.boxes, ref["retina_out"])
    assert anchors.levels[0].stride == (7, 7)


@pytest.mark.parametrize(
    ("name", "convention", "offset"),
    [
        ("mm_out", "mmdet", 0),
        ("mm_alt_out", "detectron2", 0.5),
        ("d2_out", "detectron2", 0),
        ("d2_offset_out", "detectron2", 0.5),
    ],
)
def test_pyramid_matches_reference_library(ref, name, convention, offset):
    assert_close(
        create_reference_pyramid(ref, convention=convention, offset=offset).boxes, ref[name]
    )


@pytest.mark.parametrize(("name", "convention"), [("mm_out", "mmdet"), ("d2_out", "detectron2")])
def test_retinanet_first_levels_match_reference(ref, name, convention):
    anchors = retinanet(ref["image_hw"], convention=convention)
    assert_close(anchors.boxes[: anchors.levels[3].start], ref[name])


@pytest.mark.parametrize("convention", ["mmdet", "detectron2"])
def test_faster_rcnn_anchor_size_is_eight_strides(convention):
    anchors = faster_rcnn((100, 141), convention=convention)
    assert_close(np.sqrt(ac.area(anchors.boxes)), 8 * anchors.strides[:, 0])
    assert_close(anchors.boxes[4], np.array([-12, -16, 20, 16]))


@pytest.mark.parametrize(
    ("name", "convention"), [("ssd_out", "torchvision"), ("mmssd_out", "mmdet")]
)
def test_ssd300_matches_reference(backend, ref, name, convention):
    anchors = ssd(300, convention=convention, like=backend(0.0))
    assert_close(backend.numpy(anchors.boxes), ref[name])


def test_ssd_matches_torchvision_on_non_square_image(ref):
    options = {
        "convention": "torchvision",
        "scales": [*np.linspace(*ref["ssdrect_range"], 3), 1],
        "ratios": remove_padding(ref["ssdrect_ratios"]),
    }
    from_grids = ssd(ref["image_hw"], strides=None, grids=ref["grids"], **options)
    assert_close(from_grids.boxes, ref["ssdrect_out"])
    from_strides = ssd(ref["image_hw"], strides=ref["strides"], clip=False, **options)
    assert_close(from_strides.boxes, ref["ssdrect_steps_out"])


@given(
    st.tuples(st.integers(40, 200), st.integers(40, 200)),
    st.lists(st.integers(1, 300), min_size=1, max_size=8),
    st.lists(st.sampled_from([0.25, 1 / 3, 0.36, 0.5, 1, 1.44, 2, 4, 9]), min_size=1, max_size=4),
)
def test_rounding_equals_torchvision(image_size, sizes, ratios):
    torch, utils = map(pytest.importorskip, ["torch", "torchvision.models.detection.anchor_utils"])
    images = utils.ImageList(torch.empty(1, 1, *image_size), [image_size])
    feature_maps = [torch.empty(1, 1, 5, 7), torch.empty(1, 1, 2, 3)]
    (expected,) = utils.AnchorGenerator([sizes] * 2, [ratios] * 2)(images, feature_maps)
    anchors = pyramid(
        images.tensors.shape[-2:],
        sizes=[sizes] * 2,
        ratios=ratios,
        grids=[x.shape[-2:] for x in feature_maps],
        convention="torchvision",
        like=feature_maps[0],
    )
    assert torch.equal(anchors.boxes, expected)


def test_points_match_reference(backend, ref):
    anchors = points(ref["image_hw"], ref["strides"], like=backend(0.0))
    backend.assert_equal(anchors.centers, ref["points_out"][:, :2])
    backend.assert_equal(anchors.strides, ref["points_out"][:, 2:])
    backend.assert_equal(ac.convert(anchors.boxes, "xyxy", "cxcywh"), ref["points_out"])


def test_yx_arguments_give_xy_results():
    anchors = points((64, 64), [(4, 10)], grids=[(2, 3)], offset=0)
    assert anchors.centers.tolist() == [[0, 0], [10, 0], [20, 0], [0, 4], [10, 4], [20, 4]]
    assert anchors.strides.tolist() == [[10, 4]] * 6
    assert anchors.levels == (ac.anchors.Level(0, (2, 3), 1, (4, 10)),)


def test_fractional_stride_adds_no_cell():
    assert all(points(100, [100 / n]).levels[0].grid == (n, n) for n in range(1, 100))


def test_centers_match_boxes():
    anchors = ssd(300, convention="mmdet")
    assert_close(anchors.centers, ac.convert(anchors.boxes, "xyxy", "cxcywh")[:, :2])


def test_level_spans_partition_the_anchors():
    anchors = ssd(300, convention="mmdet")
    counts = [len(anchors.boxes[level.span]) for level in anchors.levels]
    assert counts == [5776, 2166, 600, 150, 36, 4]


def test_per_pixel_matches_d2l(reference):
    ref = reference("d2l")
    anchors = per_pixel(ref["small_hw"], sizes=ref["small_sizes"], ratios=ref["small_ratios"])
    assert_close(ac.normalize(anchors.boxes, ref["small_hw"]), ref["small_out"][0])


def test_per_pixel_keeps_axis_order_on_wide_image():
    anchors = per_pixel((200, 400), sizes=0.2, ratios=2, grid=(4, 8))
    box = ac.convert(anchors.boxes[1 * 8 + 6], "xyxy", "cxcywh")
    assert_close(box, np.array([325, 75, 56.56854, 28.28427]))
    assert_close(ac.normalize(box, (200, 400)), np.array([0.8125, 0.375, 0.14142, 0.14142]))


def test_valid_mask_equals_mmdet(backend, ref):
    anchors = create_reference_pyramid(ref, convention="mmdet", like=backend(0.0))
    backend.assert_equal(valid_mask(anchors, tuple(ref["mm_valid_hw"])), ref["mm_valid"])
    sizes = backend([ref["mm_valid_hw"], ref["image_hw"], (8, 8)])
    first_cells = np.all(backend.numpy(anchors.centers) == 0, axis=1)
    expected = [ref["mm_valid"], np.ones(len(anchors)), first_cells]
    backend.assert_equal(valid_mask(anchors, sizes), expected)


@pytest.mark.parametrize(
    ("like_dtype", "expected"),
    [("float64", "float64"), ("float32", "float32"), ("int64", "float32")],
)
@not_on_jax
def test_like_selects_library_device_and_dtype(backend, like_dtype, expected):
    like = backend([0], like_dtype)
    for anchors in points(16, [8], like=like), points(16, [8]).to(like):
        for array in anchors.boxes, anchors.centers, anchors.strides:
            assert backend.numpy(array).dtype == expected
        backend.assert_equal(anchors.to(like).centers, [[4, 4], [12, 4], [4, 12], [12, 12]])


def test_anchors_are_never_half_precision():
    assert points(16, [8], like=np.zeros(1, np.float16)).boxes.dtype == np.float32


@pytest.mark.slow
def test_anchors_are_a_jax_pytree():
    jax = pytest.importorskip("jax")
    anchors = points((8, 16), [8], like=jax.numpy.zeros(1))
    assert jax.jit(valid_mask)(anchors, jax.numpy.array([8, 8])).tolist() == [True, False]


def test_to_copies_the_arrays():
    anchors = points(16, [8])
    assert not np.shares_memory(anchors.to(None).boxes, anchors.boxes)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"convention": "caffe"}, ValueError, "convention must be one of 'torchvision'"),
        ({"strides": None}, TypeError, "give strides, or grids"),
        (
            {"strides": None, "grids": [8, 4]},
            TypeError,
            "strides are required for convention='mmdet'",
        ),
        ({"strides": 8}, ValueError, "strides must be a list"),
        ({"strides": [8, 0]}, ValueError, "strides must be positive"),
        ({"grids": [8]}, ValueError, "grids must have 2 entries"),
        ({"grids": [8, 4.5]}, ValueError, "grids must hold whole numbers"),
        ({"grids": [80, 4], "convention": "torchvision"}, ValueError, "no larger than image_size"),
        ({"sizes": [32]}, ValueError, "sizes must have 2 entries"),
        ({"sizes": [32, -1]}, ValueError, "sizes must be positive"),
        ({"sizes": [32, np.inf]}, ValueError, "sizes must be positive and finite, got inf"),
        ({"ratios": []}, ValueError, "ratios must hold at least 1"),
        ({"ratios": [[1], [1], [1]]}, ValueError, "ratios must have 2 entries"),
        ({"offset": 2}, ValueError, "offset must be from 0"),
        ({"like": "cuda"}, TypeError, "like must be an array"),
    ],
)
def test_pyramid_rejects_invalid_arguments(overrides, error, message):
    arguments = {"sizes": [32, 64], "ratios": [1], "strides": [8, 16], "convention": "mmdet"}
    with pytest.raises(error, match=message):
        pyramid(64, **arguments | overrides)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: ssd(512, convention="mmdet"),
            ValueError,
            "image_size must be 300 for the default",
        ),
        (
            lambda: ssd(300, convention="mmdet", scales=[0.2, 0.9]),
            ValueError,
            "must have 7 entries",
        ),
        (lambda: ssd(300, convention="detectron2"), ValueError, "convention must be one of"),
        (lambda: retinanet((3, 64, 64), convention="mmdet"), ValueError, r"be \(height, width\)"),
        (lambda: valid_mask(np.zeros((3, 4)), 8), TypeError, "anchors must be Anchors"),
        (lambda: points(20_000, [1]), ValueError, "at most 268,435,456 anchors, got 400,000,000"),
    ],
)
def test_other_functions_reject_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("size", "strides"), [((300, 300), [8, 16, 32]), ((321, 413), None)])
def test_ssd_is_bitwise_equal_to_torchvision(size, strides):
    """The last bit decides the ties between equal anchors around a small object."""
    torch = pytest.importorskip("torch")
    utils = pytest.importorskip("torchvision.models.detection.anchor_utils")
    scales, grids = [0.07, 0.33, 0.87, 1.05], [(38, 37), (19, 19), (10, 9)]
    expected = utils.DefaultBoxGenerator([[2, 3]] * 3, scales=scales, steps=strides)(
        utils.ImageList(torch.empty(1, 3, *size), [size]), [torch.empty(1, 1, *n) for n in grids]
    )
    options = {"scales": scales, "ratios": [2, 3], "strides": strides, "grids": grids}
    anchors = ac.anchors.ssd(size, convention="torchvision", **options)
    np.testing.assert_array_equal(anchors.boxes, expected[0])


def compute_mmdet_ssd_sizes(**options):
    options |= {"scales": [0.5, 2], "ratios": [16], "strides": None, "grids": [1]}
    boxes = ssd((100, 160), convention="mmdet", **options).boxes
    return (boxes[:, 2:] - boxes[:, :2]).tolist()


def test_mmdet_ssd_scales_are_fractions_of_the_shorter_side():
    assert compute_mmdet_ssd_sizes() == [[50, 50], [100, 100], [200, 12.5], [12.5, 200]]


def test_ssd_clip_limits_each_side_to_its_image_side():
    assert compute_mmdet_ssd_sizes(clip=True)[2:] == [[160, 12.5], [12.5, 100]]
