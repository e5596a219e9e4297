"""Short runs of the examples that train detectors and that patch torchvision's."""

import importlib
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.slow


@pytest.fixture
def import_example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield importlib.import_module
    torch.set_num_threads(thread_count)


@pytest.fixture
def labels_path(tmp_path):
    """A list of 20 portrait and landscape images, each with one white square."""
    pillow, lines = pytest.importorskip("PIL.Image"), []
    for index in range(20):
        x, side = 3 * index % 17, 24 + index
        image = pillow.new("L", [(64, 96), (120, 64)][index % 2])
        image.paste(255, box := (x, 20, x + side, 20 + side))
        image.save(tmp_path / f"{index}.png")
        lines.append(f"{index}.png {','.join(map(str, box))},0\n")
    (path := tmp_path / "train.txt").write_text("".join(lines))
    return path


def test_both_detectors_learn_shapes(import_example):
    results = import_example("train").main(["--steps", "120"])
    assert results["ssd"] > 0.4
    assert results["yolo"] > 0.4


def test_both_detectors_learn_from_files(import_example, labels_path):
    arguments = ["--labels", str(labels_path), "--size", "32", "--steps", "100"]
    assert min(import_example("train").main(arguments).values()) > 0.8


def test_missing_image_is_reported(import_example, labels_path, capsys):
    labels_path.with_name("0.png").unlink()
    with pytest.raises(SystemExit):
        import_example("train").main(["--labels", str(labels_path)])
    assert "1 of 20 images were not found" in capsys.readouterr().err


def test_patched_models_agree_with_torchvision(import_example, capsys):
    pytest.importorskip("torchvision")
    import_example("torchvision_swap").main(["--size", "160", "--batch", "2", "--repeats", "1"])
    output = capsys.readouterr().out
    assert "600 equal detections" in output  # RetinaNet's
    assert "400 equal detections" in output  # SSD's
