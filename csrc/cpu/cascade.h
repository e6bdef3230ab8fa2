// Cascade attention: finds the requests of a step that can read a shared prefix together.
//
// Requests share a prefix where their block tables start with the same blocks. Sorted by table,
// they are the leaves of a prefix tree, so each one's overlap with its predecessor describes any
// nesting. The tables are read on every call, so a recorded step needs no other input.
#pragma once

#include <vector>

#include "isa.h"

constexpr int64_t kSegment = 256;  // keys per segment; see attention.h
constexpr int64_t kTaskRows = 96;  // query rows per task: enough to amortize loading a segment

struct SegmentReader {
  int64_t request, rows;
  const int32_t* blocks;
  int64_t common_blocks;  // leading blocks that all of the request's rows see unmasked
  int64_t shared = 0;     // leading segments that it shares with the previous reader
};

// Sorts the readers into bundles of up to kTaskRows rows. A bundle starts where `shared` is 0.
inline void bundle_by_prefix(std::vector<SegmentReader>& readers, int64_t block_size) {
  // Exclude prefills, whose own rows already amortize a segment, and prefixes under one segment.
  for (SegmentReader& reader : readers)
    if (2 * reader.rows > kTaskRows || reader.common_blocks * block_size < kSegment)
      reader.common_blocks = 0;
  std::sort(readers.begin(), readers.end(), [](const SegmentReader& a, const SegmentReader& b) {
    const int64_t count = std::min(a.common_blocks, b.common_blocks);
    if (int order = std::memcmp(a.blocks, b.blocks, count * sizeof(int32_t))) return order < 0;
    return std::pair(a.common_blocks, a.request) < std::pair(b.common_blocks, b.request);
  });
  for (int64_t i = 1, rows = 0; i < int64_t(readers.size()); i++) {
    SegmentReader &before = readers[i - 1], &reader = readers[i];
    rows = before.rows + (before.shared ? rows : 0);
    if (rows + reader.rows > kTaskRows) continue;
    const int32_t* end = reader.blocks + std::min(before.common_blocks, reader.common_blocks);
    const int64_t alike = std::mismatch(reader.blocks, end, before.blocks).first - reader.blocks;
    reader.shared = alike * block_size / kSegment;
  }
}
