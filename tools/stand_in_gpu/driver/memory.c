/* Device memory is untouched host pages, so 80 GB of it cost nothing. It runs out when the real GPU's would. */
#include "stand_in.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/mman.h>

static const size_t GRANULE = 2 * MIB; /* the alignment and the unit of CUDA's virtual memory */
static const size_t SMALL = 64 * KIB;  /* holds flags, sizes and pickled objects; see copy_if_small */

struct block {
    char *start;
    size_t bytes;
    struct block *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *device_blocks, *pinned_blocks;
static size_t used_bytes;

static void *new_pages(size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *pages = mmap(NULL, bytes + GRANULE, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (pages == MAP_FAILED) {
        perror("the stand-in GPU got no address space; it needs vm.overcommit_memory below 2 and no `ulimit -v`");
        abort();
    }
    /* Where huge pages are the default, each small copy would otherwise take 2 MiB. */
    madvise(pages, bytes + GRANULE, MADV_NOHUGEPAGE);
    return pages + -(uintptr_t)pages % GRANULE;
}

static bool take(size_t bytes) {
    pthread_mutex_lock(&lock);
    bool fits = used_bytes + bytes <= card_memory();
    if (fits) used_bytes += bytes;
    pthread_mutex_unlock(&lock);
    return fits;
}

static void give_back(size_t bytes) {
    pthread_mutex_lock(&lock);
    used_bytes -= bytes;
    pthread_mutex_unlock(&lock);
}

static void *remember(struct block **list, void *start, size_t bytes) {
    struct block *block = malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (struct block){start, bytes, *list};
    *list = block;
    pthread_mutex_unlock(&lock);
    return start;
}

/* Returns the size of the block that begins at `start`, or 0 if none does. */
static size_t forget(struct block **list, void *start) {
    pthread_mutex_lock(&lock);
    while (*list && (*list)->start != start) list = &(*list)->next;
    struct block *block = *list;
    if (block) *list = block->next;
    pthread_mutex_unlock(&lock);
    size_t bytes = block ? block->bytes : 0;
    free(block);
    return bytes;
}

static bool lies_in(struct block **list, const char *address) {
    pthread_mutex_lock(&lock);
    struct block *block = *list;
    while (block && !(block->start <= address && address < block->start + block->bytes)) block = block->next;
    pthread_mutex_unlock(&lock);
    return block != NULL;
}

cudaError_t cudaMalloc(void **start, size_t bytes) {
    if (!take(bytes)) return cudaErrorMemoryAllocation;
    *start = remember(&device_blocks, new_pages(bytes), bytes);
    return cudaSuccess;
}

cudaError_t cudaFree(void *start) {
    size_t bytes = forget(&device_blocks, start);
    if (bytes) munmap(start, bytes);
    give_back(bytes);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = card_memory();
    *free_bytes = *total_bytes - used_bytes;
    return cudaSuccess;
}

/* Expandable segments reserve addresses first, and then map memory to them. A handle is just its size. */
CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t align, CUdeviceptr at, unsigned long long flags) {
    *start = (CUdeviceptr)remember(&device_blocks, new_pages(bytes), bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
    if (forget(&device_blocks, (void *)start)) munmap((void *)start, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    if (!take(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    give_back(handle);
    return CUDA_SUCCESS;
}

/* Symmetric memory, which async TP uses, sends each peer a file descriptor. Any will do, as nothing is shared. */
CUresult cuMemExportToShareableHandle(void *descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    *(int *)descriptor = open("/dev/null", O_RDONLY | O_CLOEXEC);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *descriptor,
                                        CUmemAllocationHandleType type) {
    *handle = 0; /* a peer's memory takes none of this card's */
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    *bytes = GRANULE;
    return CUDA_SUCCESS;
}

cudaError_t cudaHostAlloc(void **start, size_t bytes, unsigned flags) {
    *start = remember(&pinned_blocks, new_pages(bytes), bytes);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *start) {
    size_t bytes = forget(&pinned_blocks, start);
    if (bytes) munmap(start, bytes);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned flags) {
    remember(&pinned_blocks, start, bytes);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) {
    return forget(&pinned_blocks, start) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

/* Tensor.is_pinned() calls this. */
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = current_device()};
    if (lies_in(&pinned_blocks, address)) attributes->type = cudaMemoryTypeHost;
    else if (lies_in(&device_blocks, address)) attributes->type = cudaMemoryTypeDevice;
    return cudaSuccess;
}

/* Triton's and Inductor's launchers ask for the device's address of each argument. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
    *(CUdeviceptr *)value = address;
    return CUDA_SUCCESS;
}

void copy_if_small(void *to, const void *from, size_t bytes) {
    if (bytes <= SMALL) memmove(to, from, bytes);
}

/* Called after each copy to the host, which it may overwrite. python/plausible.py sets it. */
void (*stand_in_after_read_back)(void *host, size_t bytes);

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    copy_if_small(to, from, bytes);
    if (kind != cudaMemcpyDeviceToHost) return cudaSuccess;
    /* Pageable memory would keep what malloc left in it. Pinned memory starts as zeros, and is best left untouched. */
    if (bytes > SMALL && !lies_in(&pinned_blocks, to)) memset(to, 0, bytes);
    if (stand_in_after_read_back) stand_in_after_read_back(to, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    count(&stand_in_syncs);
    return cudaMemcpyAsync(to, from, bytes, kind, NULL);
}
