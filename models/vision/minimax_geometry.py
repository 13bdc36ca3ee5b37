"""How MiniMax M3 scales an image, and which tokens stand for it."""

from dataclasses import dataclass

from shoal.models.vision.geometry import GridGeometry, ImageSize, ImageTokenLayout


@dataclass(frozen=True)
class MiniMaxGeometry(GridGeometry):
    """Qwen's grid of cells, whose tokens lie between two marks and have ordinary positions."""

    def token_layout(self, size: ImageSize, low_detail: bool) -> ImageTokenLayout:
        num_tokens = super().token_layout(size, low_detail).tokens_per_run
        return ImageTokenLayout("]<]start of image[>[{0}]<]end of image[>[", 1, num_tokens)
