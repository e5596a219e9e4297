"""The exception and the warning of the file readers."""


class InputError(ValueError):
    """A file cannot be used. The message names the location, the cause and any fix.

    Attributes:
        option: The keyword argument that resolves the error, if any, such as ``"image_sizes"``.
    """

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class SkippedWarning(UserWarning):
    """Part of a dataset was skipped. `Labels.skipped` and `Labels.notes` record the same."""


SUPPORTED_FORMATS = "COCO detection JSON, Pascal VOC XML, YOLO, DOTA labels and image lists"


def create_unsupported_error(path: object, description: str) -> InputError:
    """Return the error for a file in a recognized format that `read_labels` does not read."""
    return InputError(
        f"{path} is {description}, which is not supported as labels; "
        f"the supported formats are {SUPPORTED_FORMATS}"
    )
