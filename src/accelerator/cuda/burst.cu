// Makes many short copies between device buffers in one launch.
// After a change, run build-ptx.sh; burst.rs mirrors the structs.

typedef unsigned long long u64;

struct Copy {
    u64 to, from, len;
};

struct Burst {
    u64 blocks;  // for each copy
    Copy copies[64];
};

// Neighbouring threads move neighbouring units.
template <typename Unit>
static __device__ __forceinline__ void move(const Copy &copy, unsigned thread, unsigned threads) {
    const unsigned units = copy.len / sizeof(Unit), tail = units * sizeof(Unit) + thread;
    for (unsigned i = thread; i < units; i += threads) ((Unit *)copy.to)[i] = ((const Unit *)copy.from)[i];
    if (tail < copy.len) ((char *)copy.to)[tail] = ((const char *)copy.from)[tail];
}

extern "C" __global__ void __launch_bounds__(256) rankwire_burst(const Burst burst) {
    const unsigned blocks = burst.blocks, threads = blocks * blockDim.x;
    const unsigned thread = blockIdx.x % blocks * blockDim.x + threadIdx.x;
    const Copy copy = burst.copies[blockIdx.x / blocks];
    if ((copy.to | copy.from) % 16 == 0) move<uint4>(copy, thread, threads);
    else if ((copy.to | copy.from) % 4 == 0) move<unsigned>(copy, thread, threads);
    else move<char>(copy, thread, threads);
}
