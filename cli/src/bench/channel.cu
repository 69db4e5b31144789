// The benchmarks' kernels that use channels. After a change, run src/accelerator/cuda/build-ptx.sh.
#include "rankwire.cuh"

// `rankwire bench channel --start kernel`. In each round, it sends every received word plus one. Each part
// has `words`, and belongs to one block, in which one warp serves the sender and another the receiver.
extern "C" __global__ void rounds(rankwire_channel sender, rankwire_channel receiver, unsigned long long *out,
                                  const volatile unsigned long long *in, unsigned long long parts,
                                  unsigned long long words, unsigned long long rounds) {
    const bool serves = threadIdx.x == 0 || threadIdx.x == warpSize;
    const rankwire_channel channel = threadIdx.x == 0 ? sender : receiver;
    for (unsigned round = 0; round < rounds; round++) {
        for (unsigned part = blockIdx.x; part < parts; part += gridDim.x) {
            for (unsigned long long i = threadIdx.x; i < words; i += blockDim.x)
                out[part * words + i] = in[part * words + i] + 1;
            __syncthreads();
            if (serves) rankwire_ready(channel, part);
        }
        int error = 0;
        for (unsigned part = blockIdx.x; serves && part < parts; part += gridDim.x)
            error |= rankwire_wait(channel, part);
        if (__syncthreads_or(error)) return;
    }
}

// `rankwire bench produce`. Each word becomes its index plus `first`, taken `steps` times through a linear
// congruential generator. With `sends`, each part is marked ready once it has been written.
extern "C" __global__ void produce(rankwire_channel sender, unsigned long long *out, unsigned long long parts,
                                   unsigned long long words, unsigned long long first, unsigned long long steps,
                                   unsigned long long sends) {
    for (unsigned part = blockIdx.x; part < parts; part += gridDim.x) {
        for (unsigned long long i = part * words + threadIdx.x; i < (part + 1) * words; i += blockDim.x) {
            unsigned long long word = first + i;
            for (unsigned step = 0; step < steps; step++) word = word * 0x5851F42D4C957F2Dull + 1;
            out[i] = word;
        }
        __syncthreads();
        if (sends && threadIdx.x == 0) rankwire_ready(sender, part);
    }
    for (unsigned part = blockIdx.x; sends && threadIdx.x == 0 && part < parts; part += gridDim.x)
        rankwire_wait(sender, part);
}
