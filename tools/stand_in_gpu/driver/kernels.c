/* Kernels load and launch, and do nothing. A launch is counted; calls of cuBLAS and NCCL are not. */
#include "stand_in.h"

enum { THREADS_PER_BLOCK = 1024, REGISTERS_PER_THREAD = 32, RESIDENT_BLOCKS = 2 };
enum { CUBLAS_SUCCESS = 0, CUDNN_NOT_INITIALIZED = 1001 };

long stand_in_launches;

/* PyTorch calls this before each kernel<<<...>>>(), and skips the launch unless it returns 0. */
unsigned __cudaPushCallConfiguration(void) {
    count(&stand_in_launches);
    return 1;
}

/* Triton launches its kernels through these. */
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments, void **extra) {
    count(&stand_in_launches);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
    return cuLaunchKernelEx(NULL, kernel, arguments, extra);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = new_handle();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) { return cuModuleLoadData(module, NULL); }

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
    *kernel = new_handle();
    return CUDA_SUCCESS;
}

/* Reports that every kernel uses few registers and spills none. */
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction kernel) {
    switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = THREADS_PER_BLOCK; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = REGISTERS_PER_THREAD; break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .numRegs = REGISTERS_PER_THREAD,
        .ptxVersion = 10 * card_major(),
        .binaryVersion = 10 * card_major(),
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared_bytes, unsigned flags) {
    *blocks = RESIDENT_BLOCKS;
    return cudaSuccess;
}

int cublasCreate_v2(void **handle) {
    *handle = new_handle();
    return CUBLAS_SUCCESS;
}

int cublasLtCreate(void **handle) { return cublasCreate_v2(handle); }

/* PyTorch refuses a matmul for which this finds no algorithm. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
    *found = 1;
    return CUBLAS_SUCCESS;
}

/* cuDNN plans its kernels on the card itself. This makes PyTorch raise an error before it gets that far. */
int cudnnCreate(void **handle) { return CUDNN_NOT_INITIALIZED; }
