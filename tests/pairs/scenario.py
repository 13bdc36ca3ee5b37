"""Some features, as the settings and the calls that a user would give."""

import functools
from dataclasses import replace

from shoal.api.frontend import Frontend
from shoal.api.pooling.replies import create_embeddings_reply
from shoal.cluster.preflight import check_models
from shoal.configs.errors import StartupError
from shoal.configs.settings import build_model_settings, build_settings
from shoal.models.config import read_model_config
from tests.pairs.features import ADAPTER, BLEND, LIKELY_TOKENS, MTP_HEAD, QUANTIZED_CHECKPOINT, Feature
from tests.support.models import draft_heads
from tests.support.models.adapters import make_peft_model, store_adapter
from tests.support.models.checkpoints import EOS, PROSE, tiny_checkpoint
from tests.support.models.images import IMAGE_TOKEN, VISION_SHAPES, noise_image, user_messages, vision_checkpoint
from tests.support.models.quantized import quantize_checkpoint

TOKENS = 300

_SMALL = {"kv_cache_memory_bytes": 24 << 20, "max_model_len": 768, "max_num_seqs": 16, "max_num_batched_tokens": 128}
_DULL = dict.fromkeys(map(str, LIKELY_TOKENS), 7) | {str(EOS): -100}
_HEADED = ("glm4_moe", "deepseek_v3", "qwen3_next", "qwen3_5_moe")
_WITH_HEAD = {"llama": "glm4_moe", "qwen3_moe": "glm4_moe", "qwen3_vl_moe": "qwen3_5_moe"}


class CheckpointCache:
    """Seeded checkpoints, each made when it is first wanted."""

    def __init__(self, folder):
        self.folder = folder
        self.model, self.packed, self.adapter = map(functools.cache, (self._model, self._packed, self._adapter))
        draft_heads.save_eagle3_with_reference(tiny_checkpoint(folder / "draft", seed=2), folder / "head")

    def _model(self, family, seed):
        folder = self.folder / f"{family}-{seed}"
        if family == "bert":
            return folder, tiny_checkpoint(folder, family, seed=seed, kind="AutoModel")
        model = (vision_checkpoint if family in VISION_SHAPES else tiny_checkpoint)(folder, family, seed=seed)
        if family in _HEADED:
            draft_heads.add_mtp_head_from_last_layer(folder) if family in VISION_SHAPES else draft_heads.add_mtp_head(
                model, folder
            )
        return folder, model

    def _packed(self, family):
        quantize_checkpoint(self.model(family, 0)[0], folder := self.folder / f"{family}-fp8", "fp8")
        return folder

    def _adapter(self, family):
        (folder, model), target = self.model(family, 0), "value" if family == "bert" else "o_proj"
        make_peft_model(model, own := self.folder / f"{family}-adapter", target_modules=[target])
        return store_adapter(own, folder)


class FeatureScenario:
    def __init__(self, features, stock, scratch, like=None):
        self.features, self.stock, self.scratch = features, stock, scratch
        given = {key: value for feature in features for key, value in feature.settings.items()}
        usual = Feature("", family="qwen3_moe" if "enable_expert_parallel" in given else "llama")
        self.kind = kind = like.kind if like else next((own for own in features if own.family), usual)
        family = _WITH_HEAD.get(kind.family, kind.family) if MTP_HEAD in features else kind.family
        self.family, self.packed = (like.family, like.packed) if like else (family, QUANTIZED_CHECKPOINT in features)
        self.vectors = kind.vectors
        self.values = _SMALL | kind.settings | ({"max_model_len": 128} if kind.vectors else {})
        for key, value in given.items():
            self.values[key] = value.format(stock=stock.folder, scratch=scratch) if isinstance(value, str) else value

    def only(self, features):
        """For comparing with. Offload is left out, since it is to change no bit."""
        fewer = FeatureScenario(features, self.stock, self.scratch, self)
        fewer.values.pop("sparse_offload_bytes", None)
        return fewer

    def folder(self):
        return self.stock.packed(self.family) if self.packed else self.stock.model(self.family, 0)[0]

    def new_weights(self):
        """As a trainer has them."""
        return self.stock.model(self.family, 1)[0]

    def settings(self):
        return build_model_settings(self.values | {"model": str(self.folder()), "cpu_threads": 1, "rank_timeout": 60})

    def adapters(self):
        """The id and the file of each."""
        return [self.stock.adapter(self.family)] if ADAPTER in self.features else []

    def refusal(self):
        """Why `shoal serve` would not start, if it would not."""
        try:
            check_models(build_settings({}, self.values | {"model": str(self.folder())}), lambda _: None)
            self.adapters()
        except StartupError as error:
            return str(error).removeprefix(f"{self.settings().name}: ").replace(f"{self.stock.folder}/", "")
        return None

    def calls(self, outputs=TOKENS, pictures=0):
        """The requests of each call, which gives that many tokens or vectors."""
        frontend = Frontend(settings := self.settings(), read_model_config(settings))
        jobs = self._embed(frontend, outputs) if self.vectors else self._chat(frontend, outputs, pictures)
        adapter = "".join(adapter for adapter, _ in self.adapters())
        return [
            [replace(own, id=f"call-{number}-{nth}", adapter=adapter) for nth, own in enumerate(job.requests())]
            for number, job in enumerate(jobs)
        ]

    def _embed(self, frontend, count):
        """A call for each lane, and a text for each step."""
        for number in range(self.values.get("data_parallel_size", 1)):
            yield create_embeddings_reply(
                frontend, {"input": [PROSE[7 * nth + number :][:110] for nth in range(count)]}
            ).output_processor

    def _chat(self, frontend, tokens, pictures):
        for number in range(3):
            text = PROSE[1000 * number :][:280]
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "seed": number}
            body |= {"logprobs": True, "top_logprobs": 20, "logit_bias": _DULL}
            if self.family in VISION_SHAPES:
                body["logit_bias"] = _DULL | {str(IMAGE_TOKEN): -100}
            if self.family in VISION_SHAPES and number:  # one call cannot have both images and documents
                body["messages"] = user_messages(text, noise_image(60, 40, number + pictures))
            elif BLEND in self.features:
                body["blend_documents"] = [text[10:130], text[150:270]]
            for feature in self.features:
                body |= feature.body if number in range(3)[feature.calls] else {}
            yield frontend.prepare_chat(body)
