"""Turns a set of features into the checkpoint, the settings and the calls that a user would give."""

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
_LOGIT_BIAS = dict.fromkeys(map(str, LIKELY_TOKENS), 7) | {str(EOS): -100}
_FAMILIES_WITH_MTP = ("glm4_moe", "deepseek_v3", "qwen3_next", "qwen3_5_moe")
# The family to use instead of each of these when an MTP head is wanted.
_MTP_SUBSTITUTES = {"llama": "glm4_moe", "qwen3_moe": "glm4_moe", "qwen3_vl_moe": "qwen3_5_moe"}


class CheckpointCache:
    """Seeded checkpoints, each made when it is first wanted."""

    def __init__(self, folder):
        self.folder = folder
        self.model = functools.cache(self._make_model)
        self.quantized = functools.cache(self._make_quantized)
        self.adapter = functools.cache(self._make_adapter)
        draft_heads.save_eagle3_with_reference(tiny_checkpoint(folder / "draft", seed=2), folder / "head")

    def _make_model(self, family, seed):
        folder = self.folder / f"{family}-{seed}"
        if family == "bert":
            return folder, tiny_checkpoint(folder, family, seed=seed, kind="AutoModel")
        if family in VISION_SHAPES:
            model = vision_checkpoint(folder, family, seed=seed)
            if family in _FAMILIES_WITH_MTP:
                draft_heads.add_mtp_head_from_last_layer(folder)
        else:
            model = tiny_checkpoint(folder, family, seed=seed)
            if family in _FAMILIES_WITH_MTP:
                draft_heads.add_mtp_head(model, folder)
        return folder, model

    def _make_quantized(self, family):
        folder = self.folder / f"{family}-fp8"
        quantize_checkpoint(self.model(family, 0)[0], folder, "fp8")
        return folder

    def _make_adapter(self, family):
        model_folder, model = self.model(family, 0)
        peft_folder = self.folder / f"{family}-adapter"
        make_peft_model(model, peft_folder, target_modules=["value" if family == "bert" else "o_proj"])
        return store_adapter(peft_folder, model_folder)


class FeatureScenario:
    """A set of features, with a model that suits them, or with the model of the scenario `same_model_as`."""

    def __init__(self, features, checkpoints, scratch, same_model_as=None):
        self.features = features
        self.checkpoints = checkpoints
        self.scratch = scratch
        feature_settings = {key: value for feature in features for key, value in feature.settings.items()}
        if same_model_as:
            self.model_kind = same_model_as.model_kind
            self.family = same_model_as.family
            self.is_quantized = same_model_as.is_quantized
        else:
            default_kind = Feature("", family="qwen3_moe" if "enable_expert_parallel" in feature_settings else "llama")
            self.model_kind = next((feature for feature in features if feature.family), default_kind)
            self.family = self.model_kind.family
            if MTP_HEAD in features:
                self.family = _MTP_SUBSTITUTES.get(self.family, self.family)
            self.is_quantized = QUANTIZED_CHECKPOINT in features
        self.is_pooling = self.model_kind.is_pooling

        self.values = _SMALL | self.model_kind.settings
        if self.is_pooling:
            self.values["max_model_len"] = 128
        for key, value in feature_settings.items():
            is_text = isinstance(value, str)
            self.values[key] = value.format(checkpoints=checkpoints.folder, scratch=scratch) if is_text else value

    def only(self, features):
        """Returns a scenario to compare with, which has fewer features. It has no offload, which must change no bit."""
        fewer = FeatureScenario(features, self.checkpoints, self.scratch, same_model_as=self)
        fewer.values.pop("sparse_offload_bytes", None)
        return fewer

    def folder(self):
        if self.is_quantized:
            return self.checkpoints.quantized(self.family)
        return self.checkpoints.model(self.family, 0)[0]

    def new_weights(self):
        """Returns the folder of other weights for the model, unquantized as a trainer has them."""
        return self.checkpoints.model(self.family, 1)[0]

    def settings(self):
        return build_model_settings(self.values | {"model": str(self.folder()), "cpu_threads": 1, "rank_timeout": 60})

    def adapters(self):
        """Returns the id and the file of each adapter."""
        return [self.checkpoints.adapter(self.family)] if ADAPTER in self.features else []

    def refusal(self):
        """Returns why `shoal serve` would refuse to start, or None."""
        try:
            check_models(build_settings({}, self.values | {"model": str(self.folder())}), lambda _: None)
            self.adapters()
        except StartupError as error:
            return str(error).removeprefix(f"{self.settings().name}: ").replace(f"{self.checkpoints.folder}/", "")
        return None

    def calls(self, num_outputs=TOKENS, image_seed=0):
        """Returns the engine requests of each call. A call yields `num_outputs` tokens or embeddings."""
        settings = self.settings()
        frontend = Frontend(settings, read_model_config(settings))
        if self.is_pooling:
            processors = self._embedding_calls(frontend, num_outputs)
        else:
            processors = self._chat_calls(frontend, num_outputs, image_seed)
        adapter = "".join(adapter for adapter, _ in self.adapters())
        return [
            [replace(request, id=f"call-{n}-{i}", adapter=adapter) for i, request in enumerate(processor.requests())]
            for n, processor in enumerate(processors)
        ]

    def _embedding_calls(self, frontend, num_texts):
        """Yields one call for each data-parallel engine. Each text fills a step."""
        for dp_rank in range(self.values.get("data_parallel_size", 1)):
            texts = [PROSE[7 * i + dp_rank :][:110] for i in range(num_texts)]
            yield create_embeddings_reply(frontend, {"input": texts}).output_processor

    def _chat_calls(self, frontend, num_tokens, image_seed):
        for number in range(3):
            text = PROSE[1000 * number :][:280]
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": num_tokens, "seed": number}
            body |= {"logprobs": True, "top_logprobs": 20, "logit_bias": _LOGIT_BIAS}
            if self.family in VISION_SHAPES:
                body["logit_bias"] = _LOGIT_BIAS | {str(IMAGE_TOKEN): -100}
            if self.family in VISION_SHAPES and number:  # one call cannot have both images and documents
                body["messages"] = user_messages(text, noise_image(60, 40, number + image_seed))
            elif BLEND in self.features:
                body["blend_documents"] = [text[10:130], text[150:270]]
            for feature in self.features:
                if number in range(3)[feature.calls]:
                    body |= feature.body
            processor = frontend.prepare_chat(body)
            for choice in processor.choices.values():  # a chat cannot ask for named ids beside the most likely ones
                sampling = replace(choice.request.sampling, logprob_token_ids=tuple(LIKELY_TOKENS[:number]))
                choice.request = replace(choice.request, sampling=sampling)
            yield processor
