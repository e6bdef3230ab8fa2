// Tests sampling, logprobs and penalties against references that sort the vocabulary.
#include "sampling.h"

#include "check.h"

using Floats = std::vector<float>;

Ints likeliest_first(const Floats& logits) {
  Ints order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[a] > logits[b]; });
  return order;
}

// Gumbel noise, as in minivllm/kernels/gumbel.py.
double gumbel(uint64_t key, uint32_t token) {
  auto mix = [](uint32_t x) {
    x = (x ^ x >> 16) * 0x21f0aaad;
    x = (x ^ x >> 15) * 0x735a2d97;
    return x ^ x >> 15;
  };
  const uint32_t bits = mix(mix(token ^ uint32_t(key)) + uint32_t(key >> 32));
  return -std::log(-std::log1p(-((bits >> 1) + 0.5) * 0x1p-31));
}

// The reference sampler. Top-k, top-p and min-p keep or drop tied logits together.
int32_t sample_exactly(const Floats& logits, Ints order, double temperature, size_t top_k,
                       double top_p, double min_p, uint64_t key) {
  const double largest = logits[order[0]];
  const double floor = top_k && top_k < order.size() ? logits[order[top_k - 1]] : -kInfinity;
  auto weight = [&](int32_t id) { return std::exp((logits[id] - largest) / temperature); };
  std::erase_if(order, [&](int32_t id) { return logits[id] < floor || weight(id) < min_p; });
  double total = 0, likelier = 0, best = -kInfinity, previous = largest;
  for (int32_t id : order) total += weight(id);
  int32_t winner = kNoToken;
  for (int32_t id : order) {
    if (logits[id] < previous && likelier >= top_p * total) break;
    likelier += weight(id), previous = logits[id];
    const double score = logits[id] / temperature + gumbel(key, id);
    if (score > best) best = score, winner = id;
  }
  return winner;
}

void test_sample(const Floats& logits) {
  const Logits row(logits.data(), logits.size());
  const Ints order = likeliest_first(logits);
  Scratch scratch;
  CHECK(row.sample(0, 0, 1, 0, 0, scratch) == order[0]);
  for (float temperature : {0.01f, 0.7f, 1e6f})
    for (int top_k : {0, 1, 5, 1 << 30})
      for (float top_p : {1e-30f, 0.613f, 1.f})
        for (float min_p : {0.f, 0.2f}) {
          const uint64_t key = random_bits();
          CHECK(row.sample(temperature, top_k, top_p, min_p, key, scratch) ==
                sample_exactly(logits, order, temperature, top_k, top_p, min_p, key));
        }
}

void test_logprobs(const Floats& logits, int64_t k) {
  const int32_t token = random_bits() % logits.size();
  Ints ids(1 + k, -1);
  Floats values = nans<float>(1 + k);
  Scratch scratch;
  const int32_t rank =
      Logits(logits.data(), logits.size()).logprobs(token, k, ids.data(), values.data(), scratch);
  double total = 0;
  int32_t likelier = 0;
  for (double x : logits) total += std::exp(x), likelier += x > logits[token];
  CHECK(rank == likelier + 1);
  CHECK(ids[0] == token && slice(ids, 1, k) == slice(likeliest_first(logits), 0, k));
  for (int64_t i = 0; i <= k; i++)
    CHECK(is_near(values[i], logits[ids[i]] - std::log(total), 1e-5));
}

void test_broken_rows(int64_t V) {
  Floats rows[] = {random_values<float>(V), random_values<float>(V), Floats(V, -kInfinity)};
  rows[0].back() = NAN, rows[1].back() = kInfinity;
  for (const Floats& logits : rows) {
    const Logits row(logits.data(), V);
    Scratch scratch;
    for (float temperature : {0, 1})
      CHECK(row.sample(temperature, 3, 0.5, 0, 1, scratch) == kNoToken);
    Ints ids(2, -1);
    Floats values(2);
    row.logprobs(0, 1, ids.data(), values.data(), scratch);
    CHECK(ids[1] >= 0 && ids[1] < V && !std::isfinite(values[0]));
  }
}

void test_penalties(int64_t V, int64_t prompt_len, int64_t seq_len) {
  const Floats before = random_values<float>(V);
  Floats after = before;
  Ints tokens(seq_len);
  for (int32_t& token : tokens) token = V - 1 - random_bits() % std::min<int64_t>(V, 30);
  Scratch scratch;
  apply_penalties(after.data(), V, tokens.data(), prompt_len, seq_len, 1.5, 0.25, -0.75, scratch);
  for (int32_t id = 0; id < V; id++) {
    const int64_t count = std::count(tokens.begin() + prompt_len, tokens.end(), id);
    double x = before[id];
    if (std::count(tokens.begin(), tokens.end(), id)) x = x > 0 ? x / 1.5 : x * 1.5;
    CHECK(is_near(after[id], x - 0.25 * count + (count ? 0.75 : 0), 1e-6));
  }
}

int main() {
  for (int64_t V : {1, 3, 16, 17, 100, 1003}) {
    CASE("a vocabulary of %ld", V);
    Floats plain = random_values<float>(V), tied = plain, masked = plain;
    for (float& x : tied) x = std::round(2 * x);
    for (int64_t i = 0; i + 1 < V; i++) masked[i] = i % 29 == 5 ? plain[i] : -kInfinity;
    for (const Floats& logits : {plain, tied, masked}) {
      test_sample(logits);
      for (int64_t k : {int64_t(0), std::min<int64_t>(5, V), V}) test_logprobs(logits, k);
    }
    test_broken_rows(V);
    test_penalties(V, 10, 10);
    test_penalties(V, 10, 45);
  }
}
