// A large fresh output costs more in page faults than in copying. Huge pages take 512 times fewer.
#define _DEFAULT_SOURCE // NOLINT(bugprone-reserved-identifier): declares madvise

#include "../torchmask.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef MADV_HUGEPAGE

enum { HUGE_PAGE = 2 << 20 };

static bool enabled;

static void read_switch(void) {
  const char *value = getenv("TORCHMASK_HUGE_PAGES");
  enabled = !value || strcmp(value, "0") != 0;
}

void tm_cpu_prepare_output(void *data, size_t bytes) {
  if (bytes < 2 * (size_t)HUGE_PAGE) {
    return;
  }
  static pthread_once_t switch_read = PTHREAD_ONCE_INIT;
  pthread_once(&switch_read, read_switch);
  if (enabled) {
    // Only whole huge pages inside the output, so that its neighbours are left as they are.
    const size_t lead = -(uintptr_t)data % HUGE_PAGE;
    (void)madvise((char *)data + lead, (bytes - lead) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
  }
}

#else

void tm_cpu_prepare_output(void *data, size_t bytes) {
  (void)data;
  (void)bytes;
}

#endif
