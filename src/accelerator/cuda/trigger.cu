// Runs one round of several channels. After a change, run build-ptx.sh; trigger.rs mirrors the struct.

#include "rankwire.cuh"

struct Channels {
    unsigned long long count;
    rankwire_channel each[64];
};

// Every part is marked before any is waited for, and by the thread that waits for it. The parts of all
// channels are dealt to the threads in one row. Each thread finds its channel first, so that a warp
// waits for all its parts in one loop.
extern "C" __global__ void __launch_bounds__(256) rankwire_trigger(const Channels channels) {
    for (int waiting = 0; waiting < 2; waiting++) {
        for (unsigned i = 0, part = threadIdx.x;; part += blockDim.x) {
            while (i < channels.count && part >= channels.each[i].parts) part -= channels.each[i++].parts;
            if (i == channels.count) break;
            if (waiting) rankwire_wait(channels.each[i], part);
            else rankwire_ready(channels.each[i], part);
        }
        __syncthreads();
    }
}
