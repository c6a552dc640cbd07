// Sixteen bytes in registers, as lanes of 1, 2, 4, 8 or 16 bytes. Lane numbers must be constants
// once loops are unrolled, or the vector moves to local memory.
#ifndef TORCHMASK_CUDA_VEC_CUH
#define TORCHMASK_CUDA_VEC_CUH

#include "device.cuh"

#include <string.h>

constexpr int VEC_BYTES = 16;
constexpr int VEC_WORDS = 4;

// Also holds a single element: in the first lane, with the rest zero.
struct Vec {
  uint32_t word[VEC_WORDS];
};

// The place of a width in a table of kernels for 1, 2, 4, 8 and 16 bytes.
static inline int width_slot(int width) {
  return __builtin_ctz(static_cast<unsigned>(width));
}

static inline Vec repeat_value(const tm_value &value, int width) {
  Vec repeated;
  for (int at = 0; at < VEC_BYTES; at += width) {
    memcpy(reinterpret_cast<char *>(&repeated) + at, &value, static_cast<size_t>(width));
  }
  return repeated;
}

TM_SHARED int misalignment(const char *address, int bytes) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % static_cast<unsigned>(bytes));
}

TM_DEVICE Vec from_bits(uint64_t bits) {
  return {{static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32), 0, 0}};
}

TM_DEVICE uint64_t bits_of(const Vec &element) {
  return element.word[0] | static_cast<uint64_t>(element.word[1]) << 32;
}

template <int Bytes> TM_DEVICE Vec load_aligned(const char *from) {
  if constexpr (Bytes == 16) {
    const uint4 words = *reinterpret_cast<const uint4 *>(from);
    return {{words.x, words.y, words.z, words.w}};
  } else if constexpr (Bytes == 8) {
    return from_bits(*reinterpret_cast<const uint64_t *>(from));
  } else if constexpr (Bytes == 4) {
    return from_bits(*reinterpret_cast<const uint32_t *>(from));
  } else if constexpr (Bytes == 2) {
    return from_bits(*reinterpret_cast<const uint16_t *>(from));
  } else {
    return from_bits(*reinterpret_cast<const uint8_t *>(from));
  }
}

template <int Bytes> TM_DEVICE void store_aligned(char *to, const Vec &value) {
  if constexpr (Bytes == 16) {
    *reinterpret_cast<uint4 *>(to) = {value.word[0], value.word[1], value.word[2], value.word[3]};
  } else if constexpr (Bytes == 8) {
    *reinterpret_cast<uint64_t *>(to) = bits_of(value);
  } else if constexpr (Bytes == 4) {
    *reinterpret_cast<uint32_t *>(to) = value.word[0];
  } else if constexpr (Bytes == 2) {
    *reinterpret_cast<uint16_t *>(to) = static_cast<uint16_t>(value.word[0]);
  } else {
    *reinterpret_cast<uint8_t *>(to) = static_cast<uint8_t>(value.word[0]);
  }
}

// An element of 16 bytes may be aligned to only 8.
template <int Width> TM_DEVICE Vec load_element(const char *from) {
  if constexpr (Width == 16) {
    const Vec low = load_aligned<8>(from);
    const Vec high = load_aligned<8>(from + 8);
    return {{low.word[0], low.word[1], high.word[0], high.word[1]}};
  } else {
    return load_aligned<Width>(from);
  }
}

template <int Width> TM_DEVICE void store_element(char *to, const Vec &element) {
  if constexpr (Width == 16) {
    store_aligned<8>(to, element);
    store_aligned<8>(to + 8, {{element.word[2], element.word[3], 0, 0}});
  } else {
    store_aligned<Width>(to, element);
  }
}

TM_DEVICE uint32_t low_bits(int count) {
  return count >= 32 ? ~0U : (1U << count) - 1;
}

template <int Width> TM_DEVICE Vec lane_of(const Vec &lanes, int lane) {
  Vec element = {};
  if constexpr (Width < 4) {
    element.word[0] = lanes.word[lane * Width / 4] >> (lane * Width % 4 * 8) & low_bits(Width * 8);
  } else {
#pragma unroll
    for (int i = 0; i < Width / 4; i++) {
      element.word[i] = lanes.word[lane * Width / 4 + i];
    }
  }
  return element;
}

template <int Width> TM_DEVICE void set_lane(Vec &lanes, int lane, const Vec &element) {
  if constexpr (Width < 4) {
    const int shift = lane * Width % 4 * 8;
    uint32_t &word = lanes.word[lane * Width / 4];
    word = (word & ~(low_bits(Width * 8) << shift)) | element.word[0] << shift;
  } else {
#pragma unroll
    for (int i = 0; i < Width / 4; i++) {
      lanes.word[lane * Width / 4 + i] = element.word[i];
    }
  }
}

// Drops the first lane, and moves the others down: the way to visit lanes in a rolled loop.
template <int Width> TM_DEVICE void drop_first_lane(Vec &lanes) {
#pragma unroll
  for (int i = 0; i < VEC_WORDS; i++) {
    const int from = i + (Width < 4 ? 1 : Width / 4);
    const uint32_t next = from < VEC_WORDS ? lanes.word[from % VEC_WORDS] : 0;
    lanes.word[i] = Width < 4 ? __funnelshift_r(lanes.word[i], next, Width * 8) : next;
  }
}

// `element` in each of the first `Lanes` lanes.
template <int Width, int Lanes = VEC_BYTES / Width> TM_DEVICE Vec splat(const Vec &element) {
  Vec lanes = {};
#pragma unroll
  for (int lane = 0; lane < Lanes; lane++) {
    set_lane<Width>(lanes, lane, element);
  }
  return lanes;
}

// Turns each byte that is not 0 into 1.
TM_DEVICE uint32_t to_bools(uint32_t bytes) {
  return ((((bytes & 0x7f7f7f7fU) + 0x7f7f7f7fU) | bytes) & 0x80808080U) >> 7;
}

TM_DEVICE Vec to_bools(const Vec &bytes) {
  return {{to_bools(bytes.word[0]), to_bools(bytes.word[1]), to_bools(bytes.word[2]),
           to_bools(bytes.word[3])}};
}

TM_DEVICE uint32_t union_of_words(const Vec &lanes) {
  return lanes.word[0] | lanes.word[1] | lanes.word[2] | lanes.word[3];
}

#endif
