// Template: loads, stores and choices between lanes. `left` is how many lanes lie inside the run.

// Some of the lanes. `&` works on both forms.
#ifdef HAS_MASK_REGISTERS
typedef uint16_t Choice;
#else
typedef Flags Choice;
#endif

typedef struct {
  Vector x;
  Choice kept; // by the mask, and inside the run
} Part;

TM_INLINE Vector TYPED(all)(Number value) {
  return value - (Vector){0}; // unlike an addition, this keeps the sign of a zero
}

TM_INLINE Flags TYPED(lane_numbers)(void) {
  static const __typeof__(((Flags){0})[0]) NUMBERS[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                        8, 9, 10, 11, 12, 13, 14, 15};
  return *(const Flags *)NUMBERS;
}

TM_INLINE Vector TYPED(blend)(Flags first, Vector a, Vector b) {
  return (Vector)(((Flags)a & first) | ((Flags)b & ~first));
}

TM_INLINE Vector TYPED(pick)(Choice first, Vector a, Vector b) {
#ifdef HAS_MASK_REGISTERS
  return (Vector)pick_lanes(first, (__m512i)a, (__m512i)b, sizeof(Number));
#else
  return TYPED(blend)(first, a, b);
#endif
}

TM_INLINE Choice TYPED(first_lanes)(int64_t left) {
#ifdef HAS_MASK_REGISTERS
  return (Choice)((1U << left) - 1);
#else
  return TYPED(lane_numbers)() < (int)left;
#endif
}

// A NULL mask keeps every element.
TM_INLINE Choice TYPED(kept)(const uint8_t *mask, int64_t i, int64_t left) {
  if (!mask) {
    return TYPED(first_lanes)(left);
  }
#ifdef HAS_MASK_REGISTERS
  return set_lanes(mask + i, left, sizeof(Number));
#else
  return ~(left == WHOLE ? (Flags)clear_lanes(mask + i, sizeof(Number))
                         : (Flags)clear_last_lanes(mask + i, left, sizeof(Number)));
#endif
}

TM_INLINE Vector TYPED(get)(const char *values, int64_t i, int64_t left) {
  const Element *first = (const Element *)values + i;
  return left == WHOLE ? *(const Vector *)first
                       : (Vector)load_part(first, left * (int64_t)sizeof(Number));
}

TM_INLINE Part TYPED(take)(const char *values, const uint8_t *mask, int64_t i, int64_t left) {
  return (Part){TYPED(get)(values, i, left), TYPED(kept)(mask, i, left)};
}

TM_INLINE void TYPED(put)(char *out, int64_t i, int64_t left, Vector value) {
  if (left == WHOLE) {
    *(Vector *)((Element *)out + i) = value;
  } else {
    store_part((Element *)out + i, (bytes)value, left * (int64_t)sizeof(Number));
  }
}

TM_INLINE Vector TYPED(shuffled)(Vector a, Vector b, Flags order) {
  Vector out = a;
  SHUFFLE_LANES(out, a, b, order);
  return out;
}

// Each lane trades places with the one whose number differs in the bit `distance`.
TM_INLINE Vector TYPED(swapped)(Vector x, int distance) {
  return TYPED(shuffled)(x, x, TYPED(lane_numbers)() ^ distance);
}

// As `shuffled`, from one vector, and for an order that is not a constant.
TM_INLINE Vector TYPED(looked_up)(Vector table, Flags order) {
#ifdef __clang__
  return TYPED(shuffled)(table, table, order);
#else
  return __builtin_shuffle(table, order);
#endif
}
