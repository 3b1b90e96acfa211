/* How libraries find the driver's functions and name its errors. */
#include "stand_in.h"

#include <dlfcn.h>

static CUresult do_nothing(void) { return CUDA_SUCCESS; }

/* PyTorch and CUTLASS look up the driver's functions through this one. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = do_nothing;
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

/* NVIDIA's own libraries ask these for undocumented tables. They get an error, and conclude that there is no driver. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_FOUND; }

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *result) {
    return CUDA_ERROR_NOT_FOUND;
}

#undef cuGetProcAddress /* the header defines it as an alias of the second version */
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    return CUDA_ERROR_NOT_FOUND;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    default: return "not supported by the stand-in GPU";
    }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

/* The runtime numbers these errors as the driver does. */
CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = cudaGetErrorString((cudaError_t)error);
    return CUDA_SUCCESS;
}
