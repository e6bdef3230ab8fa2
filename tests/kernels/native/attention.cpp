// Tests RoPE, KV cache writes and paged attention, step by step as the engine calls them.
#include "attention.h"

#include "check.h"

struct Layer {
  int64_t heads, kv_heads, D, rotary_dim, window;
  float soft_cap;
  bool is_causal = true;

  int64_t token_stride() const { return (heads + 2 * kv_heads) * D; }  // q, then k, then v
  float scale() const { return 1 / std::sqrt(float(D)); }
};

// Only the tokens from `first_query` on are queries. The earlier ones are a cached prefix.
struct Request {
  int32_t first_query, length;
};
constexpr Request kRequests[] = {{0, 1}, {0, 35}, {249, 262}, {527, 530}};
constexpr int32_t kNumRequests = std::size(kRequests), kMaxLength = 530;

template <class T>
using PerRequest = std::vector<std::vector<T>>;

// A minimal engine whose KV cache starts as NaN, with its blocks in random order.
template <class T, class C>
class Engine {
 public:
  Engine(Layer layer, const PerRequest<T>& qkv, const std::vector<float>& cos_sin,
         int64_t block_size, int threads)
      : layer_(layer),
        qkv_(qkv),
        cos_sin_(cos_sin),
        threads_(threads),
        cache_{nullptr, 0, block_size, layer.D},
        table_stride_(ceil_div(kMaxLength, block_size)),
        table_(kNumRequests * table_stride_) {
    std::vector<int32_t*> entries;
    for (int32_t r = 0; r < kNumRequests; r++)
      for (int64_t i = 0; i < ceil_div(kRequests[r].length, block_size); i++) {
        entries.push_back(&table_[r * table_stride_ + i]);
        *entries.back() = entries.size() - 1;
        std::swap(*entries.back(), *entries[random_bits() % entries.size()]);
      }
    cache_.block_stride = layer.kv_heads * ceil_div(block_size, kPageTokens) * cache_.page_size();
    memory_.resize(entries.size() * cache_.block_stride);
    std::memset((void*)memory_.data(), 0xff, memory_.size() * sizeof(C));
    cache_.data = memory_.data();
  }

  // Runs steps of up to `chunk` tokens from each of up to `batch_size` requests.
  void run(int32_t chunk, size_t batch_size) {
    for (int32_t r = 0; r < kNumRequests; r++)
      if (kRequests[r].first_query) step({r}, kRequests[r].first_query, false);
    for (Ints slots;; slots.clear()) {
      for (int32_t r = kNumRequests - 1; r >= 0 && slots.size() < batch_size; r--)
        if (computed_[r] < kRequests[r].length) slots.push_back(r);
      if (slots.empty()) return;
      step(slots, chunk, true);
    }
  }

  PerRequest<T> queries{kNumRequests}, outputs{kNumRequests};

 private:
  void step(Ints slots, int32_t chunk, bool attends) {
    const int64_t stride = layer_.token_stride(), D = layer_.D, size = cache_.block_size;
    Ints query_start{0}, seq_lens, positions, slot_mapping;
    Ints table(table_.size(), 1 << 30);  // blocks that no query sees get invalid ids
    std::vector<T> qkv;
    for (int32_t r : slots) {
      const int32_t start = computed_[r], end = std::min(start + chunk, kRequests[r].length);
      const int64_t first_key = layer_.window ? std::max<int64_t>(0, start - layer_.window + 1) : 0;
      for (int64_t i = first_key / size; i < ceil_div(end, size); i++)
        table[r * table_stride_ + i] = table_[r * table_stride_ + i];
      for (int32_t p = start; p < end; p++) {
        positions.push_back(p);
        slot_mapping.push_back(table_[r * table_stride_ + p / size] * size + p % size);
      }
      append(qkv, slice(qkv_[r], start * stride, (end - start) * stride));
      query_start.push_back(positions.size()), seq_lens.push_back(computed_[r] = end);
    }
    const int64_t tokens = positions.size(), width = layer_.heads * D;
    // Add a padding token, which must not be written to the cache.
    positions.push_back(0), slot_mapping.push_back(-1), append(qkv, nans<T>(stride));
    for (Ints* ints : {&query_start, &seq_lens, &positions, &slot_mapping}) ints->shrink_to_fit();
    qkv.shrink_to_fit();

    const Heads<const T> q{qkv.data(), stride, layer_.heads, D};
    const Heads<const T> k{q.data + width, stride, layer_.kv_heads, D};
    const Heads<const T> v{k.data + layer_.kv_heads * D, stride, layer_.kv_heads, D};
    std::vector<T> rotated = nans<T>((tokens + 1) * width), out = nans<T>(tokens * width);
    ThreadPool pool(threads_);
    rotate_and_cache(pool, rotated.data(), q, k, v, cos_sin_.data(), layer_.rotary_dim,
                     positions.data(), slot_mapping.data(), cache_, tokens + 1);
    if (!attends) return;

    rotated = slice(rotated, 0, tokens * width);
    const AttentionBatch batch{query_start.data(), seq_lens.data(), slots.data(),  table.data(),
                               table_stride_,      layer_.kv_heads, layer_.window, layer_.scale(),
                               layer_.soft_cap,    layer_.is_causal};
    Attention<T, C>(out.data(), {rotated.data(), width, layer_.heads, D}, cache_, batch)
        .run(pool, tokens);
    for (size_t s = 0; s < slots.size(); s++) {
      const int64_t start = query_start[s] * width, count = query_start[s + 1] * width - start;
      append(queries[slots[s]], slice(rotated, start, count));
      append(outputs[slots[s]], slice(out, start, count));
    }
  }

  static void append(std::vector<T>& to, const std::vector<T>& more) {
    for (T value : more) to.push_back(value);
  }

  Layer layer_;
  const PerRequest<T>& qkv_;
  const std::vector<float>& cos_sin_;
  int threads_;
  KVCache<C> cache_;
  int64_t table_stride_;
  Ints table_;
  std::vector<C> memory_;
  int32_t computed_[kNumRequests] = {};
};

void rotate_exactly(Layer layer, Doubles& qkv, const std::vector<float>& cos_sin) {
  const int64_t half = layer.rotary_dim / 2;
  for (size_t p = 0; p < qkv.size() / layer.token_stride(); p++)
    for (int64_t head = 0; head < layer.heads + layer.kv_heads; head++)
      for (int64_t i = 0; i < half; i++) {
        double* x = &qkv[p * layer.token_stride() + head * layer.D + i];
        const double a = x[0], b = x[half], cos = cos_sin[p * 2 * half + i],
                     sin = cos_sin[p * 2 * half + half + i];
        x[0] = a * cos - b * sin, x[half] = b * cos + a * sin;
      }
}

Doubles attend_exactly(Layer layer, const Doubles& qkv, int64_t position, int64_t head) {
  const int64_t stride = layer.token_stride(), D = layer.D;
  const double* q = &qkv[position * stride + head * D];
  Doubles out(D);
  double total = 0;
  const int64_t last = layer.is_causal ? position : qkv.size() / stride - 1;
  for (int64_t p = last; p >= 0 && (!layer.window || p > position - layer.window); p--) {
    const double* k = &qkv[p * stride + (layer.heads + head * layer.kv_heads / layer.heads) * D];
    double score = 0;
    for (int64_t d = 0; d < D; d++) score += q[d] * k[d];
    score *= layer.scale();
    if (layer.soft_cap) score = layer.soft_cap * std::tanh(score / layer.soft_cap);
    const double weight = std::exp(score);
    total += weight;
    for (int64_t d = 0; d < D; d++) out[d] += weight * k[layer.kv_heads * D + d];
  }
  for (double& value : out) value /= total;
  return out;
}

template <class T, class C = T>
void test_layer(Layer layer) {
  const int64_t D = layer.D, half = layer.rotary_dim / 2;
  const double rounding = std::is_same_v<C, int8_t> ? 0.03 : 1e-5;
  CASE("%s, %ld heads of %ld, window %ld", kName<T>, layer.heads, D, layer.window);
  std::vector<float> cos_sin(kMaxLength * 2 * half);
  for (int64_t p = 0; p < kMaxLength; p++)
    for (int64_t i = 0; i < half; i++) {
      cos_sin[p * 2 * half + i] = std::cos(p / (1.f + i));
      cos_sin[p * 2 * half + half + i] = std::sin(p / (1.f + i));
    }
  PerRequest<T> qkv;
  for (Request request : kRequests)
    qkv.push_back(random_values<T>(request.length * layer.token_stride()));

  Engine<T, C> whole(layer, qkv, cos_sin, 16, 1);
  whole.run(kMaxLength, kNumRequests);
  for (int32_t r = 0; r < kNumRequests; r++) {
    Doubles exact = widen(qkv[r]);
    rotate_exactly(layer, exact, cos_sin);
    for (int64_t p = kRequests[r].first_query, i = 0; p < kRequests[r].length; p++)
      for (int64_t head = 0; head < layer.heads; head++) {
        const Doubles expected = attend_exactly(layer, exact, p, head);
        for (int64_t d = 0; d < D; d++, i++) {
          CHECK(is_near(whole.queries[r][i], exact[p * layer.token_stride() + head * D + d], 1e-6));
          CHECK(is_near(whole.outputs[r][i], expected[d], rounding + 2 * kEpsilon<T>));
        }
      }
  }

  // Block size, threads, chunk and batch size.
  constexpr int kWays[][4] = {{16, 3, 99, 4}, {48, 2, 1, 4}, {32, 1, 5, 1}, {5, 3, 11, 2}};
  for (const auto& [block_size, threads, chunk, batch_size] : kWays) {
    CASE("%s, %ld heads of %ld, window %ld, blocks of %d, %d threads, chunks of %d", kName<T>,
         layer.heads, D, layer.window, block_size, threads, chunk);
    Engine<T, C> other(layer, qkv, cos_sin, block_size, threads);
    other.run(layer.is_causal ? chunk : kMaxLength, batch_size);
    for (int32_t r = 0; r < kNumRequests; r++) CHECK(same_bits(other.outputs[r], whole.outputs[r]));
  }
}

// Cascade attention must be bit-identical to plain attention on requests that share prefixes.
template <class T>
void test_cascade(int64_t block_size, int threads, int32_t copies) {
  CASE("%s, cascade, blocks of %ld, %d threads, %d copies", kName<T>, block_size, threads, copies);
  constexpr int64_t kHeads = 6, kKvHeads = 2, D = 10;
  // Length, new tokens, the request whose prefix it shares, and the length of that prefix.
  constexpr int32_t kTree[][4] = {{540, 1, 0, 0},   {270, 2, 1, 0}, {531, 4, 0, 520},
                                  {262, 1, 1, 260}, {20, 20, 4, 0}, {513, 1, 0, 270}};
  const int64_t stride = ceil_div(540, block_size);
  Ints query_start{0}, seq_lens, slots, table;
  int32_t num_blocks = 0;
  for (int32_t copy = 0; copy < copies; copy++)
    for (const auto& [length, count, parent, alike] : kTree) {
      for (int64_t i = 0; i < stride; i++)
        table.push_back(i < alike / block_size    ? table[parent * stride + i]
                        : i * block_size < length ? num_blocks++
                                                  : 1 << 30);
      slots.push_back(slots.size()), seq_lens.push_back(length);
      query_start.push_back(query_start.back() + count);
    }
  for (Ints* ints : {&query_start, &seq_lens, &slots, &table}) ints->shrink_to_fit();
  KVCache<T> cache{nullptr, kKvHeads * 2 * round_up(block_size, kPageTokens) * 16, block_size, D};
  const int64_t tokens = query_start.back();
  std::vector<T> memory = random_values<T>(num_blocks * cache.block_stride);
  const std::vector<T> q = random_values<T>(tokens * kHeads * D);
  cache.data = memory.data();

  std::vector<T> outputs[2];
  for (bool cascades : {false, true}) {
    const AttentionBatch batch{query_start.data(),
                               seq_lens.data(),
                               slots.data(),
                               table.data(),
                               stride,
                               kKvHeads,
                               0,
                               0.3f,
                               0,
                               true,
                               cascades};
    ThreadPool pool(cascades ? threads : 1);
    outputs[cascades] = nans<T>(q.size());
    const Attention<T> attention(outputs[cascades].data(), {q.data(), kHeads * D, kHeads, D}, cache,
                                 batch);
    const int64_t saved = attention.run(pool, tokens);
    CHECK(!cascades ? saved == 0 : copies == 1 ? saved == 4 * kKvHeads : saved > 4 * kKvHeads);
  }
  for (T value : outputs[0]) CHECK(std::isfinite(widen(value)));
  CHECK(same_bits(outputs[1], outputs[0]));
}

int main() {
  for_each_format([&]<class T>() {
    test_cascade<T>(16, 1, 1), test_cascade<T>(5, 3, 1), test_cascade<T>(16, 2, 7);
  });
  constexpr Layer kLayers[] = {{3, 1, 64, 64, 0, 0},   {2, 2, 6, 6, 0, 2},
                               {14, 2, 18, 10, 21, 0}, {1, 1, 104, 52, 1, 0},
                               {2, 1, 40, 40, 270, 5}, {2, 2, 32, 32, 0, 0, false}};
  for (Layer layer : kLayers) for_each_format([&]<class T>() { test_layer<T>(layer); });
  for (Layer layer : kLayers) test_layer<bf16, int8_t>(layer);
}
