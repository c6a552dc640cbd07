// What the x86 sets share. Each includes this where its instructions are allowed.
#ifndef TORCHMASK_CPU_ISA_X86_H
#define TORCHMASK_CPU_ISA_X86_H

TM_INLINE __m128i load16(const void *from) {
  return _mm_loadu_si128(from);
}

TM_INLINE __m256i load32(const void *from) {
  return _mm256_loadu_si256(from);
}

#endif
