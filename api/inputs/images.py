"""A prompt's images: checks them, and gives each its tokens."""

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

_FULL_SIZE_IMAGES = 10  # whose pixels a prompt may have


class _CheckedImage(NamedTuple):
    data: bytes
    low: bool
    layout: ImageTokenLayout


class ImagePromptBuilder:
    def __init__(self, settings: ModelSettings, card: ModelConfig, words: Vocabulary) -> None:
        assert card.spec.vision
        self._settings, self._vision, self._words, self._context = settings, card.spec.vision, words, card.max_model_len
        self.image_token: str = card.tokenizer.id_to_token(self._vision.image_token_id) or ""
        if words.encode(self.image_token * 2, add_special_tokens=False).ids != [self._vision.image_token_id] * 2:
            raise StartupError(
                f"tokenizer.json has no added token {self._vision.image_token_id}, which config.json has for images"
            )

    def build_from_text(
        self, pieces: list[str], urls: list[ImageUrl], add_special_tokens: bool = False
    ) -> TokenizedPrompt:
        """The images stand between the pieces. The image token in a piece is only a token."""
        if len(pieces) != len(urls) + 1:
            raise ApiError(f"the prompt has places for {len(pieces) - 1} images, and there are {len(urls)}")
        checked = self._check(urls)
        texts = (own.layout.placeholder.format(self.image_token * own.layout.tokens_per_run) for own in checked)
        text = pieces[0] + "".join(map(str.__add__, texts, pieces[1:]))
        tokens = self._words.encode(text, add_special_tokens, ids_only=True).ids
        return self._placed(tokens, checked, [piece.count(self.image_token) for piece in pieces])

    def build_from_tokens(self, tokens: list[int], urls: list[ImageUrl]) -> TokenizedPrompt:
        """Which have all the images' tokens already."""
        return self._placed(tokens, self._check(urls), [0] * (len(urls) + 1))

    def _check(self, urls: list[ImageUrl]) -> list[_CheckedImage]:
        from shoal.models.vision.decoding import check_image  # here, since it needs Pillow

        if len(urls) > MAX_IMAGES:
            raise ApiError(f"the prompt has {len(urls)} images, and the limit is {MAX_IMAGES}")
        settings, checked, pixels = self._settings, list[_CheckedImage](), 0
        hosts, most = settings.allow_image_host, settings.max_image_bytes
        total = max(most, MAX_TOTAL_BYTES)

        def admit(width: int, height: int, memory: int) -> None:
            nonlocal pixels
            pixels += width * height
            if width * height > settings.max_image_pixels:
                raise ValueError(f"it has {width} by {height} pixels, and the limit is {settings.max_image_pixels:,}")
            if pixels > _FULL_SIZE_IMAGES * settings.max_image_pixels:
                raise ValueError(f"with it, the images have over {_FULL_SIZE_IMAGES} times --max-image-pixels")
            memory_quota.reserve_scratch(memory)

        try:
            memory_quota.reserve_scratch(
                2 * min(total, sum(len(own.url) if image_fetching.is_data_url(own.url) else most for own in urls))
            )
            files = image_fetching.fetch_images([own.url for own in urls], hosts, most, total)
            memory_quota.reserve_for_request(
                3 * sum(map(len, files))
            )  # each also lies in a message to a replica, and in its socket
            for data, low in zip(files, (own.detail == "low" for own in urls), strict=True):
                size = check_image(data, admit)
                checked.append(_CheckedImage(data, low, self._vision.geometry.token_layout(size, low)))
                if (tokens := sum(own.layout.num_runs * own.layout.tokens_per_run for own in checked)) >= self._context:
                    cause = (
                        f"this model's maximum context length is {self._context} tokens, and the images take {tokens}"
                    )
                    raise image_fetching.UnusableImageError(
                        len(checked) - 1, f"{cause}; send smaller ones, or set detail to low"
                    )
        except image_fetching.UnusableImageError as refusal:
            raise ApiError(f"image {refusal.args[0] + 1}: {refusal.args[1]}") from None
        except ApiError:
            raise
        except ValueError as error:
            raise ApiError(f"image {len(checked) + 1}: {error}") from None
        return checked

    def _placed(self, tokens: list[int], checked: list[_CheckedImage], strays: list[int]) -> TokenizedPrompt:
        places = [position for position, token in enumerate(tokens) if token == self._vision.image_token_id]
        if len(places) != (
            needed := sum(strays) + sum(own.layout.num_runs * own.layout.tokens_per_run for own in checked)
        ):
            raise ApiError(f"the images take {needed} image tokens, and the prompt has {len(places)}")
        images, first = list[PromptImage](), 0
        for (data, low, layout), skipped in zip(checked, strays, strict=False):
            mine = places[(first := first + skipped) : (first := first + layout.num_runs * layout.tokens_per_run)]
            starts = tuple(mine[:: layout.tokens_per_run])
            if mine != [start + offset for start in starts for offset in range(layout.tokens_per_run)]:
                raise ApiError(
                    f"image {len(images) + 1} takes runs of {layout.tokens_per_run} tokens, and the prompt's are others"
                )
            digest = hashlib.sha256(bytes([low]) + data).digest()
            images.append(PromptImage(data, low, digest, starts, layout.tokens_per_run, layout.num_columns))
        return TokenizedPrompt(tokens, images=tuple(images))
