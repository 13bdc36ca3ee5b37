"""A prompt's images: checks them, and gives each its tokens."""

import hashlib
from typing import NamedTuple

from shoal.api import allowance, fetching
from shoal.api.errors import ApiError
from shoal.api.job import Prompt
from shoal.api.schemas import ImageUrl
from shoal.api.vocabulary import Vocabulary
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings
from shoal.engine.request import Image
from shoal.models.card import ModelCard
from shoal.models.vision.geometry import Layout

MAX_IMAGES = 128  # in a prompt
MAX_TOTAL_BYTES = 128 << 20

_FULL_SIZE_IMAGES = 10  # whose pixels a prompt may have


class _Checked(NamedTuple):
    data: bytes
    low: bool
    layout: Layout


class Images:
    def __init__(self, settings: ModelSettings, card: ModelCard, words: Vocabulary) -> None:
        assert card.spec.vision
        self._settings, self._vision, self._words, self._context = settings, card.spec.vision, words, card.context
        self.token: str = card.tokenizer.id_to_token(self._vision.token) or ""
        if words.encode(self.token * 2, add_special_tokens=False).ids != [self._vision.token] * 2:
            raise StartupError(
                f"tokenizer.json has no added token {self._vision.token}, which config.json has for images"
            )

    def in_text(self, pieces: list[str], urls: list[ImageUrl], add_special_tokens: bool = False) -> Prompt:
        """The images stand between the pieces. The image token in a piece is only a token."""
        if len(pieces) != len(urls) + 1:
            raise ApiError(f"the prompt has places for {len(pieces) - 1} images, and there are {len(urls)}")
        checked = self._check(urls)
        texts = (own.layout.text.format(self.token * own.layout.length) for own in checked)
        text = pieces[0] + "".join(map(str.__add__, texts, pieces[1:]))
        tokens = self._words.encode(text, add_special_tokens, ids_only=True).ids
        return self._placed(tokens, checked, [piece.count(self.token) for piece in pieces])

    def in_tokens(self, tokens: list[int], urls: list[ImageUrl]) -> Prompt:
        """Which have all the images' tokens already."""
        return self._placed(tokens, self._check(urls), [0] * (len(urls) + 1))

    def _check(self, urls: list[ImageUrl]) -> list[_Checked]:
        from shoal.models.vision.decoding import check  # here, since it needs Pillow

        if len(urls) > MAX_IMAGES:
            raise ApiError(f"the prompt has {len(urls)} images, and the limit is {MAX_IMAGES}")
        settings, checked, pixels = self._settings, list[_Checked](), 0
        hosts, most = settings.allow_image_host, settings.max_image_bytes
        total = max(most, MAX_TOTAL_BYTES)

        def admit(width: int, height: int, memory: int) -> None:
            nonlocal pixels
            pixels += width * height
            if width * height > settings.max_image_pixels:
                raise ValueError(f"it has {width} by {height} pixels, and the limit is {settings.max_image_pixels:,}")
            if pixels > _FULL_SIZE_IMAGES * settings.max_image_pixels:
                raise ValueError(f"with it, the images have over {_FULL_SIZE_IMAGES} times --max-image-pixels")
            allowance.use(memory)

        try:
            allowance.use(2 * min(total, sum(len(own.url) if fetching.is_inline(own.url) else most for own in urls)))
            files = fetching.read_all([own.url for own in urls], hosts, most, total)
            allowance.keep(3 * sum(map(len, files)))  # each also lies in a message to a replica, and in its socket
            for data, low in zip(files, (own.detail == "low" for own in urls), strict=True):
                size = check(data, admit)
                checked.append(_Checked(data, low, self._vision.geometry.layout(size, low)))
                if (tokens := sum(own.layout.runs * own.layout.length for own in checked)) >= self._context:
                    cause = (
                        f"this model's maximum context length is {self._context} tokens, and the images take {tokens}"
                    )
                    raise fetching.Unusable(len(checked) - 1, f"{cause}; send smaller ones, or set detail to low")
        except fetching.Unusable as refusal:
            raise ApiError(f"image {refusal.args[0] + 1}: {refusal.args[1]}") from None
        except ApiError:
            raise
        except ValueError as error:
            raise ApiError(f"image {len(checked) + 1}: {error}") from None
        return checked

    def _placed(self, tokens: list[int], checked: list[_Checked], strays: list[int]) -> Prompt:
        places = [position for position, token in enumerate(tokens) if token == self._vision.token]
        if len(places) != (needed := sum(strays) + sum(own.layout.runs * own.layout.length for own in checked)):
            raise ApiError(f"the images take {needed} image tokens, and the prompt has {len(places)}")
        images, first = list[Image](), 0
        for (data, low, layout), skipped in zip(checked, strays, strict=False):
            mine = places[(first := first + skipped) : (first := first + layout.runs * layout.length)]
            starts = tuple(mine[:: layout.length])
            if mine != [start + offset for start in starts for offset in range(layout.length)]:
                raise ApiError(
                    f"image {len(images) + 1} takes runs of {layout.length} tokens, and the prompt's are others"
                )
            digest = hashlib.sha256(bytes([low]) + data).digest()
            images.append(Image(data, low, digest, starts, layout.length, layout.columns))
        return Prompt(tokens, images=tuple(images))
