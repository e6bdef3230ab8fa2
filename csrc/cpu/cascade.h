// Cascade attention: which requests of a step can read their first keys together.
//
// Requests share a prefix where their block tables begin alike. Sorted by their tables, they are
// the leaves of a tree in order, so what each shares with the one before it describes any nesting
// of prefixes. The tables are read afresh in every call, so a recorded step needs no other input.
#pragma once

#include <vector>

#include "isa.h"

constexpr int64_t kSegment = 256;  // keys; see attention.h
constexpr int64_t kTaskRows = 96;  // enough to reuse a segment from the cache

struct Reader {
  int64_t request, rows;
  const int32_t* blocks;
  int64_t common_blocks;  // the first ones, which all its rows see in full
  int64_t shared = 0;     // segments that it reads with the reader before it
};

// Sorts the readers into bundles of up to kTaskRows rows. The first of each has `shared` 0.
inline void bundle_by_prefix(std::vector<Reader>& readers, int64_t block_size) {
  for (Reader& reader : readers)  // a prompt's own rows are enough
    if (2 * reader.rows > kTaskRows || reader.common_blocks * block_size < kSegment)
      reader.common_blocks = 0;
  std::sort(readers.begin(), readers.end(), [](const Reader& a, const Reader& b) {
    const int64_t count = std::min(a.common_blocks, b.common_blocks);
    if (int order = std::memcmp(a.blocks, b.blocks, count * sizeof(int32_t))) return order < 0;
    return std::pair(a.common_blocks, a.request) < std::pair(b.common_blocks, b.request);
  });
  for (int64_t i = 1, rows = 0; i < int64_t(readers.size()); i++) {
    Reader &before = readers[i - 1], &reader = readers[i];
    rows = before.rows + (before.shared ? rows : 0);
    if (rows + reader.rows > kTaskRows) continue;
    const int32_t* end = reader.blocks + std::min(before.common_blocks, reader.common_blocks);
    const int64_t alike = std::mismatch(reader.blocks, end, before.blocks).first - reader.blocks;
    reader.shared = alike * block_size / kSegment;
  }
}
