// What the stand-in runtime offers beyond CUDA's API, to launch.cpp and to aten_on_cpu.py.
#pragma once

#include <functional>

extern "C" {

// Runs `work` on a stream: now, at the next wait for a held stream, or in each replay of a capture.
// Returns a cudaError_t.
int stand_in_submit(void *handle, const std::function<void()> &work);
int stand_in_submit_call(void *stream, void (*work)());

// Whether work that is submitted now would run later.
bool stand_in_defers(void *handle);
bool stand_in_is_capturing(void *handle);

// Makes a stream as slow as it may be: its work waits until something waits for it.
void stand_in_hold(void *handle);

// A device-side assert. No more work runs, and every wait and launch fails.
void stand_in_assert();

const char *stand_in_describe(int error);
}
