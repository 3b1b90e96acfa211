/* Streams and events. Nothing is ever queued, so a wait returns at once, and is counted. */
#include "stand_in.h"

enum { LOWEST_PRIORITY = 0, HIGHEST_PRIORITY = -5 };

/* The same time between any two events makes autotuning end soon, and pick the same kernel in every run. */
static const float ELAPSED_MS = 20;

long stand_in_syncs;

/* Called in each wait. python/plausible.py sets it. */
void (*stand_in_during_wait)(void);

static cudaError_t host_wait(void) {
    count(&stand_in_syncs);
    if (stand_in_during_wait) stand_in_during_wait();
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) { return host_wait(); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return host_wait(); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return host_wait(); }

void *new_handle(void) {
    static uintptr_t last = 4096; /* small numbers name CUDA's default streams */
    return (void *)__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    *stream = new_handle();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreate(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = LOWEST_PRIORITY;
    *highest = HIGHEST_PRIORITY;
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = LOWEST_PRIORITY;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

/* The other output arguments are set only during a graph capture. */
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return cudaStreamIsCapturing(stream, status);
}

/* This fails on purpose. Otherwise a CUDA graph would seem to work, but capture nothing. */
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    return cudaErrorNotSupported;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = new_handle();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    *ms = ELAPSED_MS;
    return cudaSuccess;
}
