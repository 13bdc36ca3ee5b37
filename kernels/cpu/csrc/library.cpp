// The C interface that native.py loads, and the table of operations.
#include <map>
#include <string_view>

#include "attention/attention.h"
#include "attention/block_attention.h"
#include "attention/compressed_attention.h"
#include "attention/indexer.h"
#include "attention/inverse_rope.h"
#include "attention/latent.h"
#include "attention/page_offload.h"
#include "attention/pooled_indexer.h"
#include "attention/qk_norm.h"
#include "attention/query_scales.h"
#include "cast.h"
#include "encoder.h"
#include "exchange.h"
#include "lora.h"
#include "moe/expert_inputs.h"
#include "moe/expert_scales.h"
#include "moe/route.h"
#include "pool.h"
#include "probe.h"
#include "recurrent/kimi_delta.h"
#include "recurrent/recurrent.h"
#include "residual/gated_residual.h"
#include "residual/hyper_connections.h"
#include "residual/ngram_embedding.h"
#include "sample.h"

namespace {

template <class Kind>
std::unique_ptr<Op> make(Arguments arguments) {
  return std::make_unique<Kind>(arguments);
}

// T is the type of the weights and of the KV cache.
template <class T>
const std::map<std::string_view, std::unique_ptr<Op> (*)(Arguments)> OPS = {
    {"pack", make<Pack<T>>},
    {"quantize", make<Quantize<T>>},
    {"round_rows", make<RoundRows<T>>},
    {"embed", make<Embed<T>>},
    {"rms_norm", make<RmsNorm<T>>},
    {"select", make<Select>},
    {"linear", make<Linear<T, Finish::STORE>>},
    {"linear_add", make<Linear<T, Finish::ADD>>},
    {"gated_linear", make<Linear<T, Finish::GATE>>},
    {"qk_mean_squares", make<QKMeanSquares>},
    {"normalize_qk", make<NormalizeQK>},
    {"rope_store", make<RopeStore<T>>},
    {"attention", make<Attention<T>>},
    {"gate", make<Gate<T>>},
    {"cast", make<Cast<T>>},
    {"clear", make<Clear>},
    {"add_normed", make<AddNormed>},
    {"scale_by_sigmoid", make<ScaleBySigmoid>},
    {"soft_cap", make<SoftCap>},
    {"scale_columns", make<ScaleColumns>},
    {"scale_by_position", make<ScaleByPosition>},
    {"sigmoid_gate", make<SigmoidGate<T>>},
    {"squared_relu", make<SquaredRelu<T>>},
    {"recur", make<Recur>},
    {"kimi_delta", make<KimiDelta<T>>},
    {"normalize_heads", make<NormalizeHeads<T>>},
    {"latent_store", make<LatentStore<T>>},
    {"linear_by_head", make<Linear<T, Finish::BY_HEAD>>},
    {"latent_attention", make<LatentAttention<T>>},
    {"choose_keys", make<ChooseKeys<T>>},
    {"rotate_queries", make<RotateQueries<T>>},
    {"store_tokens", make<StoreTokens<T>>},
    {"compress_tokens", make<CompressTokens<T>>},
    {"choose_entries", make<ChooseEntries<T>>},
    {"compressed_attention", make<CompressedAttention<T>>},
    {"repeat_streams", make<RepeatStreams>},
    {"mean_of_streams", make<MeanOfStreams>},
    {"read_streams", make<ReadStreams>},
    {"write_streams", make<WriteStreams>},
    {"normalize_streams", make<NormalizeStreams<T>>},
    {"low_rank_silu", make<LowRankSilu<T>>},
    {"mix_streams", make<MixStreams<T>>},
    {"add_to_streams", make<AddToStreams>},
    {"lookup_ngrams", make<LookupNgrams<T>>},
    {"add_ngram_values", make<AddNgramValues>},
    {"pool_keys", make<PoolKeys<T>>},
    {"choose_pools", make<ChoosePools<T>>},
    {"store_index_keys", make<StoreIndexKeys<T>>},
    {"choose_blocks", make<ChooseBlocks<T>>},
    {"block_attention", make<BlockAttention<T>>},
    {"summarize", make<Summarize<T>>},
    {"choose_pages", make<ChoosePages<T>>},
    {"bring_pages", make<BringPages>},
    {"listed_attention", make<ListedAttention<T>>},
    {"rectified_attention", make<RectifiedAttention<T>>},
    {"read_back", make<ReadBack<T>>},
    {"layer_norm", make<LayerNorm<T>>},
    {"gelu", make<Gelu<T>>},
    {"pool", make<PoolRows<T>>},
    {"route", make<Route>},
    {"scale_by_expert", make<ScaleByExpert>},
    {"weigh_inputs", make<WeighInputs<T>>},
    {"place", make<Place>},
    {"experts", make<Experts<T>>},
    {"combine", make<Combine<T>>},
    {"add_updates", make<AddUpdates<T>>},
    {"adapted_experts", make<AdaptedExperts<T>>},
    {"copy", make<Copy>},
    {"add", make<AddParts>},
    {"post_slots", make<PostSlots>},
    {"arrive", make<Arrive>},
    {"await", make<Await>},
    {"forbid", make<Forbid>},
    {"sample", make<Sample>},
    {"score", make<Score>},
    {"feed", make<Feed>},
    {"read_probe", make<ReadProbe>},
    {"multiply_probe", make<MultiplyProbe<T>>},
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Returns whether this CPU runs the named instruction set. Python asks the portable library, which loads anywhere.
bool cpu_runs(const char* name) {
  const std::string_view path = name;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (path == "avx2") return avx2;
  if (path == "avx512") return avx512;
  if (path == "avx512_bf16") return avx512 && __builtin_cpu_supports("avx512bf16");
#endif
  return path == "portable";
}

bool multiplies_bf16() { return HAS_BF16_DOT; }

Pool* pool_new() { return new Pool; }
void pool_free(Pool* pool) { delete pool; }
void pool_add_thread(Pool* pool) { pool->add_thread(); }
uint64_t pool_progress(const Pool* pool) { return pool->progress(); }

bool pool_run(Pool* pool, const Program* program) {
  pool->run(*program);
  return std::none_of(program->begin(), program->end(), [](auto& op) { return op->failed(); });
}

Program* program_new() { return new Program; }
void program_free(Program* program) { delete program; }

bool program_add(Program* program, const char* name, bool is_bf16, const Argument* arguments) {
  const auto& ops = is_bf16 ? OPS<bf16> : OPS<float>;
  const auto found = ops.find(name);
  if (found != ops.end()) program->push_back(found->second(Arguments(arguments)));
  return found != ops.end();
}
}
#pragma GCC visibility pop
