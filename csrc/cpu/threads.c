// Shares tasks between threads, each with its own workspace.
#include "cpu.h"

typedef struct {
  int64_t tasks, each;
  tm_task_fn body;
  void *job;
  char *workspaces;
} sharing;

static void run_parts(int64_t begin, int64_t end, void *opaque) {
  const sharing *work = opaque;
  work->body(begin * work->each, tm_min(end * work->each, work->tasks), work->job,
             work->workspaces + begin * TM_WORKSPACE_BYTES);
}

void tm_run_tasks(tm_context *context, int64_t tasks, int64_t bytes, tm_task_fn body, void *job) {
  const int64_t threads = tm_min(tm_min(tasks, context->threads), bytes / TM_BYTES_PER_THREAD);
  if (threads <= 1) {
    body(0, tasks, job, context->workspace);
    return;
  }
  sharing work = {tasks, tm_ceil_div(tasks, threads), body, job, context->workspace};
  context->parallel_for(tm_ceil_div(tasks, work.each), run_parts, &work);
}
