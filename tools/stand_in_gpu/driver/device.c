/* The GPUs and their properties. PyTorch picks kernels by these figures, and Triton
 * refuses a kernel that needs more shared memory than they allow. */
#include "stand_in.h"

#include "settings.h"

enum {
    CUDA_13_0 = 13000,
    WARP = 32,
    THREADS_PER_BLOCK = 1024,
    THREADS_PER_SM = 2048,
    BLOCKS_PER_SM = 32,
    REGISTERS = 65536,
    BLOCK_DEPTH = 64,
    GRID_WIDTH = INT32_MAX,
    GRID_HEIGHT = 65535,
    DEFAULT_SHARED_MEMORY = 48 * KIB,
    RESERVED_SHARED_MEMORY = KIB,
};

struct card {
    int major;
    const char *name;
    int memory_mib; /* as CUDA reports it, which is less than nvidia-smi shows */
    int sms, shared_kib_per_sm, l2_mib, clock_mhz, memory_clock_mhz, memory_bus_bits;
};

static const struct card CARDS[] = {
    {8, "NVIDIA A100-SXM4-80GB", 81153, 108, 164, 40, 1410, 1593, 5120},
    {9, "NVIDIA H100 80GB HBM3", 81079, 132, 228, 50, 1980, 2619, 5120},
    {10, "NVIDIA B200", 182631, 148, 228, 126, 1965, 3996, 7680},
};

static __thread int device_of_thread;

int card_major(void) { return setting("STAND_IN_MAJOR", DEFAULT_MAJOR); }

static const struct card *card(void) {
    for (size_t i = 0; i < sizeof CARDS / sizeof *CARDS; i++)
        if (CARDS[i].major == card_major()) return &CARDS[i];
    abort(); /* `run` refuses every other value */
}

size_t card_memory(void) { return setting("STAND_IN_MIB", card()->memory_mib) * MIB; }

int current_device(void) { return device_of_thread; }

static int attribute(CUdevice_attribute which) {
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card()->major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card()->sms;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return WARP;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return THREADS_PER_BLOCK;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return THREADS_PER_SM;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return GRID_WIDTH;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return GRID_HEIGHT;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return REGISTERS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return DEFAULT_SHARED_MEMORY;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return card()->shared_kib_per_sm * KIB;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        return card()->shared_kib_per_sm * KIB - RESERVED_SHARED_MEMORY;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return card()->clock_mhz * 1000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return card()->memory_clock_mhz * 1000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return card()->memory_bus_bits;
    /* With these, PyTorch would share memory through a fabric and NVSwitch, which are not there. */
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: return 0;
    default: return 1; /* most others ask whether a feature exists */
    }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = attribute(which);
    return CUDA_SUCCESS;
}

/* The runtime numbers its attributes as the driver does. */
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    *value = attribute((CUdevice_attribute)which);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .uuid.bytes = {device + 1},
        .pciBusID = FIRST_PCI_BUS + device,
        .major = card()->major,
        .totalGlobalMem = card_memory(),
        .memoryBusWidth = card()->memory_bus_bits,
        .l2CacheSize = card()->l2_mib * MIB,
        .multiProcessorCount = card()->sms,
        .warpSize = WARP,
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .maxThreadsPerMultiProcessor = THREADS_PER_SM,
        .maxBlocksPerMultiProcessor = BLOCKS_PER_SM,
        .maxThreadsDim = {THREADS_PER_BLOCK, THREADS_PER_BLOCK, BLOCK_DEPTH},
        .maxGridSize = {GRID_WIDTH, GRID_HEIGHT, GRID_HEIGHT},
        .regsPerBlock = REGISTERS,
        .regsPerMultiprocessor = REGISTERS,
        .sharedMemPerBlock = DEFAULT_SHARED_MEMORY,
        .sharedMemPerBlockOptin = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .sharedMemPerMultiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
    };
    strcpy(properties->name, card()->name);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *gpus) {
    *gpus = gpu_count();
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = device_of_thread;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= gpu_count()) return cudaErrorInvalidDevice;
    device_of_thread = device;
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 1;
    return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

/* All GPUs share one context. It is active only on the rank's own GPU, as in a real job. */
static char the_context;

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = device == setting("LOCAL_RANK", 0);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)&the_context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return cuCtxGetCurrent(context); }

CUresult cuCtxGetDevice(CUdevice *device) { return cuDeviceGet(device, device_of_thread); }

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_13_0;
    return CUDA_SUCCESS;
}

cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }
