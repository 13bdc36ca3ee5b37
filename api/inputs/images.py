"""Fetches and checks a prompt's images, and gives each its image tokens."""

import hashlib
from typing import NamedTuple

from shoal.api import memory_quota
from shoal.api.errors import ApiError
from shoal.api.inputs import image_fetching
from shoal.api.outputs.output_processor import TokenizedPrompt
from shoal.api.protocol.openai import ImageUrl
from shoal.api.tokenization.vocabulary import Vocabulary
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings
from shoal.engine.request import PromptImage
from shoal.models.config import ModelConfig
from shoal.models.vision.geometry import ImageTokenLayout

MAX_IMAGES = 128  # in a prompt
MAX_TOTAL_BYTES = 128 << 20

_FULL_SIZE_IMAGES = 10  # a prompt may have as many pixels as this many images of the maximum size


class _CheckedImage(NamedTuple):
    """An image file that is within the limits, with the tokens that it takes."""

    data: bytes
    low_detail: bool
    layout: ImageTokenLayout

    @property
    def num_tokens(self) -> int:
        return self.layout.num_runs * self.layout.tokens_per_run


class ImagePromptBuilder:
    """Builds the prompts with images for one vision model."""

    def __init__(self, settings: ModelSettings, model_config: ModelConfig, vocabulary: Vocabulary) -> None:
        assert model_config.spec.vision
        self._settings = settings
        self._vision = model_config.spec.vision
        self._vocabulary = vocabulary
        self._max_model_len = model_config.max_model_len

        def added_token(token_id: int) -> str:
            token: str = model_config.tokenizer.id_to_token(token_id) or ""
            if vocabulary.encode(token * 2, add_special_tokens=False).ids != [token_id] * 2:
                raise StartupError(f"tokenizer.json has no added token {token_id}, which config.json has for images")
            return token

        self._run_token = added_token(self._vision.image_token_id)  # what an image's features replace
        self._marks = list(map(added_token, self._vision.mark_token_ids))
        # What stands for a whole image in a chat template's output, or in a prompt's text.
        template_token_id = self._vision.template_token_id or self._vision.image_token_id
        self.image_token = self._vision.geometry.template_token or added_token(template_token_id)

    def build_from_text(
        self, pieces: list[str], urls: list[ImageUrl], add_special_tokens: bool = False
    ) -> TokenizedPrompt:
        """Builds a prompt with an image between each two pieces of text. An image token within a piece is no image."""
        if len(pieces) != len(urls) + 1:
            raise ApiError(f"the prompt has places for {len(pieces) - 1} images, and there are {len(urls)}")
        checked = self._fetch_and_check(urls)
        layouts = (image.layout for image in checked)
        texts = (layout.placeholder.format(self._run_token * layout.tokens_per_run, *self._marks) for layout in layouts)
        text = pieces[0] + "".join(map(str.__add__, texts, pieces[1:]))
        tokens = self._vocabulary.encode(text, add_special_tokens, ids_only=True).ids
        return self._locate_images(tokens, checked, [piece.count(self._run_token) for piece in pieces])

    def build_from_tokens(self, tokens: list[int], urls: list[ImageUrl]) -> TokenizedPrompt:
        """Builds a prompt from token ids that already include every image's tokens."""
        return self._locate_images(tokens, self._fetch_and_check(urls), [0] * (len(urls) + 1))

    def _fetch_and_check(self, urls: list[ImageUrl]) -> list[_CheckedImage]:
        from shoal.models.vision.decoding import check_image  # here, since it needs Pillow

        if len(urls) > MAX_IMAGES:
            raise ApiError(f"the prompt has {len(urls)} images, and the limit is {MAX_IMAGES}")
        settings = self._settings
        checked: list[_CheckedImage] = []
        pixels = 0

        def admit(width: int, height: int, memory: int) -> None:
            nonlocal pixels
            pixels += width * height
            if width * height > settings.max_image_pixels:
                raise ValueError(f"it has {width} by {height} pixels, and the limit is {settings.max_image_pixels:,}")
            if pixels > _FULL_SIZE_IMAGES * settings.max_image_pixels:
                raise ValueError(f"with it, the images have over {_FULL_SIZE_IMAGES} times --max-image-pixels")
            memory_quota.reserve_scratch(memory)

        try:
            for data, url in zip(self._fetch(urls), urls, strict=True):
                low_detail = url.detail == "low"
                size = check_image(data, admit)
                checked.append(_CheckedImage(data, low_detail, self._vision.geometry.token_layout(size, low_detail)))
                num_tokens = sum(image.num_tokens for image in checked)
                if num_tokens >= self._max_model_len:
                    raise image_fetching.UnusableImageError(
                        len(checked) - 1,
                        f"this model's maximum context length is {self._max_model_len} tokens, "
                        f"and the images take {num_tokens}; send smaller ones, or set detail to low",
                    )
        except image_fetching.UnusableImageError as refusal:
            raise ApiError(f"image {refusal.args[0] + 1}: {refusal.args[1]}") from None
        except ApiError:
            raise
        except ValueError as error:
            raise ApiError(f"image {len(checked) + 1}: {error}") from None
        return checked

    def _fetch(self, images: list[ImageUrl]) -> list[bytes]:
        """Returns the images' files, and reserves the memory for them."""
        urls = [image.url for image in images]
        max_bytes = self._settings.max_image_bytes
        max_total_bytes = max(max_bytes, MAX_TOTAL_BYTES)
        expected_bytes = sum(len(url) if image_fetching.is_data_url(url) else max_bytes for url in urls)
        memory_quota.reserve_scratch(2 * min(max_total_bytes, expected_bytes))
        files = image_fetching.fetch_images(urls, self._settings.allow_image_host, max_bytes, max_total_bytes)
        # Each file is also held in a message to a replica, and in that replica's socket buffer.
        memory_quota.reserve_for_request(3 * sum(map(len, files)))
        return files

    def _locate_images(
        self, tokens: list[int], checked: list[_CheckedImage], stray_counts: list[int]
    ) -> TokenizedPrompt:
        """Finds each image's tokens in the prompt.

        `stray_counts` has the number of image tokens before each image, and after the last, that belong to no image.
        """
        positions = [position for position, token in enumerate(tokens) if token == self._vision.image_token_id]
        needed = sum(stray_counts) + sum(image.num_tokens for image in checked)
        if len(positions) != needed:
            raise ApiError(f"the images take {needed} image tokens, and the prompt has {len(positions)}")
        images: list[PromptImage] = []
        end = 0
        for image, num_strays in zip(checked, stray_counts, strict=False):
            data, low_detail, layout = image
            first = end + num_strays
            end = first + image.num_tokens
            image_positions = positions[first:end]
            starts = tuple(image_positions[:: layout.tokens_per_run])
            if image_positions != [start + offset for start in starts for offset in range(layout.tokens_per_run)]:
                raise ApiError(
                    f"image {len(images) + 1} takes runs of {layout.tokens_per_run} tokens, and the prompt's are others"
                )
            digest = hashlib.sha256(bytes([low_detail]) + data).digest()
            images.append(PromptImage(data, low_detail, digest, starts, layout.tokens_per_run, layout.num_columns))
        return TokenizedPrompt(tokens, images=tuple(images))
