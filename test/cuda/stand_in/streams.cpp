// The stand-in's streams, events and graphs. A piece of work is a closure, and a graph is a list of
// them. Capture records work without running it.
#include "work.h"

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

using Work = std::function<void()>;

struct CUgraph_st {
  std::vector<Work> nodes;
  unsigned long long id = 0;
  bool invalidated = false;
};

struct CUgraphExec_st {
  std::shared_ptr<const std::vector<Work>> nodes;
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  unsigned long long capture = 0; // the id of the graph that it was recorded in
};

namespace {

struct Stream {
  std::deque<Work> waiting;
  bool held = false;
  cudaGraph_t capture = nullptr;
};

// Work may take Python's lock, so this one is never held while work runs.
std::mutex mutex;
std::atomic<bool> asserted;

// Never destroyed, since torch still frees memory at exit.
std::map<void *, Stream> &streams() {
  static auto *all = new std::map<void *, Stream>;
  return *all;
}

cudaError_t status() {
  return asserted ? cudaErrorAssert : cudaSuccess;
}

void run(const Work &work) {
  if (!asserted) {
    work();
  }
}

void drain(void *handle) {
  for (;;) {
    std::unique_lock lock(mutex);
    std::deque<Work> &waiting = streams()[handle].waiting;
    if (waiting.empty()) {
      return;
    }
    const Work next = std::move(waiting.front());
    waiting.pop_front();
    lock.unlock();
    run(next);
  }
}

cudaError_t wait_for(void *handle) {
  {
    const std::scoped_lock lock(mutex);
    Stream &stream = streams()[handle];
    if (stream.capture) {
      stream.capture->invalidated = true;
      return cudaErrorStreamCaptureUnsupported;
    }
    stream.held = false;
  }
  drain(handle);
  return status();
}

cudaError_t submit(void *stream, const Work &work) {
  return static_cast<cudaError_t>(stand_in_submit(stream, work));
}

} // namespace

int stand_in_submit(void *handle, const Work &work) {
  const cudaError_t before = status();
  std::unique_lock lock(mutex);
  Stream &stream = streams()[handle];
  if (stream.capture) {
    stream.capture->nodes.push_back(work);
    return stream.capture->invalidated ? cudaErrorStreamCaptureInvalidated : before;
  }
  if (stream.held) {
    stream.waiting.push_back(work);
  } else {
    lock.unlock();
    run(work);
  }
  return before; // as on a GPU, a launch does not report its own assert
}

int stand_in_submit_call(void *stream, void (*work)()) {
  return stand_in_submit(stream, work);
}

bool stand_in_defers(void *handle) {
  const std::scoped_lock lock(mutex);
  return streams()[handle].capture || streams()[handle].held;
}

bool stand_in_is_capturing(void *handle) {
  const std::scoped_lock lock(mutex);
  return streams()[handle].capture != nullptr;
}

void stand_in_hold(void *handle) {
  const std::scoped_lock lock(mutex);
  streams()[handle].held = true;
}

void stand_in_assert() {
  asserted = true;
}

// The parameters have our names, not those in CUDA's header.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned /*flags*/) {
  *stream = reinterpret_cast<cudaStream_t>(new int); // only its address is used
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return wait_for(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return wait_for(stream);
}

cudaError_t cudaDeviceSynchronize() {
  std::vector<void *> handles;
  {
    const std::scoped_lock lock(mutex);
    for (const auto &entry : streams()) {
      handles.push_back(entry.first);
    }
  }
  for (void *handle : handles) {
    if (const cudaError_t error = wait_for(handle)) {
      return error;
    }
  }
  return status();
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return submit(stream, [=] { std::memmove(to, from, bytes); });
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return wait_for(nullptr);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
  return submit(stream, [=] { std::memset(to, value, bytes); });
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const std::scoped_lock lock(mutex);
  const CUgraph_st *capture = streams()[handle].capture;
  *event = {handle, capture ? capture->id : 0};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (event->capture != 0) {
    return cudaErrorCapturedEvent;
  }
  drain(event->stream);
  return status();
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return cudaEventSynchronize(event);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  if (event->capture != 0) { // the waiting stream joins the capture
    const std::scoped_lock lock(mutex);
    streams()[handle].capture = streams()[event->stream].capture;
  } else if (stand_in_is_capturing(handle)) {
    return cudaErrorStreamCaptureIsolation;
  } else if (event->stream != handle) {
    drain(event->stream);
  }
  return cudaSuccess;
}

// Capture and replay

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode * /*mode*/) {
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode /*mode*/) {
  static unsigned long long captures;
  const std::scoped_lock lock(mutex);
  if (!handle || streams()[handle].capture) {
    return cudaErrorStreamCaptureUnsupported;
  }
  streams()[handle].capture = new CUgraph_st{{}, ++captures};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph) {
  const std::scoped_lock lock(mutex);
  *graph = streams()[handle].capture;
  if (!*graph) {
    return cudaErrorIllegalState;
  }
  for (auto &entry : streams()) {
    entry.second.capture = entry.second.capture == *graph ? nullptr : entry.second.capture;
  }
  return (*graph)->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *capture) {
  return cudaStreamGetCaptureInfo(stream, capture);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *capture,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t ** /*dependencies*/,
                                     const cudaGraphEdgeData ** /*edges*/, size_t *count) {
  const std::scoped_lock lock(mutex);
  CUgraph_st *open = streams()[handle].capture;
  *capture = !open               ? cudaStreamCaptureStatusNone
             : open->invalidated ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
  if (id && open) {
    *id = open->id;
  }
  if (graph) {
    *graph = open;
  }
  if (count) {
    *count = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t * /*nodes*/, size_t *count) {
  *count = graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *runnable = new CUgraphExec_st{std::make_shared<const std::vector<Work>>(graph->nodes)};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  return submit(stream, [nodes = runnable->nodes] {
    for (const Work &node : *nodes) {
      run(node);
    }
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  delete runnable;
  return cudaSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
