// Lets a CUDA kernel start the transfers of a rankwire channel, and wait for them. It compiles with
// nvcc and with NVRTC, and includes nothing. docs/channels.md has the rules and an example.
//
// For each part, one thread calls rankwire_ready and then one thread calls rankwire_wait, in turn and
// as often as the program likes. The two may be in different kernels of one stream or graph. Each wait
// reads across the bus, so waits in different threads end sooner than the same waits in one.
#ifndef RANKWIRE_CUH
#define RANKWIRE_CUH

#define RANKWIRE_CHANNEL_VERSION 1

// What rankwire_wait returns. After an error, every later wait on the channel fails too.
enum {
    RANKWIRE_OK = 0,
    RANKWIRE_ERR_PEER = 1,       // the peer has died, left or closed its end
    RANKWIRE_ERR_CANCELLED = 2,  // this process has cancelled or closed the channel, or shut down
    RANKWIRE_ERR_OTHER = 3,      // the host's `status` has the cause
    RANKWIRE_ERR_ARGUMENT = 4,   // there is no such part, or the handle is of another version
};

// The bytes of `Triggered::handle`. Pass it to a kernel by value, and treat its fields as private.
//
// The host and the device talk through 8-byte words in pinned memory. A word's high half counts the
// part's transfers, and its low half can carry 4 bytes of the part. So a short part needs no fence and
// no copy by the host: it has arrived when all its words show the new count.
struct rankwire_channel {
    unsigned version, parts;
    unsigned words_to_host, words_to_device;  // for each part; 0 is one word that carries no bytes
    unsigned *buffer, *counts;
    volatile unsigned long long *to_host, *to_device;
    volatile unsigned *error;
};

#define RANKWIRE_MAX_WORDS_ 16
#define RANKWIRE_FAILED_ 0x80000000u

// The buffer is read and written here as words. This keeps the compiler from moving the program's own
// accesses, of whatever type, across those.
#define RANKWIRE_KEEP_ORDER_() asm volatile("" ::: "memory")

// A program may include this file within extern "C", which templates cannot have.
extern "C++" {

// The two below are for parts of at most MOST words. A lone thread takes longer over the unused ones than
// the bus takes, so the shortest parts have code of their own.
template <unsigned MOST>
static __device__ __forceinline__ void rankwire_ready_(const rankwire_channel &channel, unsigned part) {
    volatile unsigned *counter = channel.counts + part;
    const unsigned words = channel.words_to_host, last = *counter;
    // The loads come before any store, so that they take one trip to memory together.
    unsigned bytes[MOST];
#pragma unroll
    for (unsigned i = 0; i < MOST; i++)
        if (i < words) bytes[i] = ((const volatile unsigned *)channel.buffer)[part * words + i];
    const unsigned count = (last + 1) & ~RANKWIRE_FAILED_;
    const unsigned long long stamp = (unsigned long long)count << 32;
#pragma unroll
    for (unsigned i = 0; i < MOST; i++)
        if (i < words) channel.to_host[part * words + i] = stamp | bytes[i];
    if (words == 0) {
        if (channel.words_to_device == 0) __threadfence_system();
        channel.to_host[part] = stamp;
    }
    *counter = count;
}

template <unsigned MOST>
static __device__ __forceinline__ int rankwire_wait_(const rankwire_channel &channel, unsigned part) {
    const unsigned count = *(volatile unsigned *)(channel.counts + part), carried = channel.words_to_device;
    const unsigned words = carried == 0 ? 1 : carried;
    const volatile unsigned long long *from = channel.to_device + part * words;
    unsigned long long seen[MOST];
    for (bool whole = false; !whole;) {
        // Neighbouring loads cross the bus one after the other, so two words go in one where they can.
#pragma unroll
        for (unsigned i = 0; i < MOST; i += 2) {
            if (i >= words) break;
#ifdef __CUDA_ARCH__
            if (words % 2 == 0) {
                asm volatile("ld.volatile.v2.u64 {%0, %1}, [%2];" : "=l"(seen[i]), "=l"(seen[i + 1]) : "l"(from + i));
                continue;
            }
#endif
            seen[i] = from[i];
            if (i + 1 < words) seen[i + 1] = from[i + 1];
        }
        whole = true;
#pragma unroll
        for (unsigned i = 0; i < MOST; i++) {
            if (i >= words || ((unsigned)(seen[i] >> 32) & ~RANKWIRE_FAILED_) == count) continue;
            if (seen[i] >> 32 & RANKWIRE_FAILED_) {
                __threadfence_system();
                return *channel.error;
            }
            whole = false;
        }
    }
#pragma unroll
    for (unsigned i = 0; i < MOST; i++)
        if (i < carried) channel.buffer[part * words + i] = (unsigned)seen[i];
    if (carried == 0 && channel.words_to_host == 0) __threadfence_system();
    return RANKWIRE_OK;
}
}

// Says that the device has finished with `part`: a sender has written it, or a receiver has read it.
// Threads that used the part must have synchronised with the caller first, as by __syncthreads().
static __device__ __forceinline__ void rankwire_ready(const rankwire_channel &channel, unsigned part) {
    if (channel.version != RANKWIRE_CHANNEL_VERSION || part >= channel.parts) return;
    RANKWIRE_KEEP_ORDER_();
    if (channel.words_to_host <= 2) rankwire_ready_<2>(channel, part);
    else rankwire_ready_<RANKWIRE_MAX_WORDS_>(channel, part);
}

// Waits until the transfer of `part` has ended. A sender may then write the part again, and a receiver
// read it. Other threads of the block may do so once they have synchronised with the caller.
static __device__ __forceinline__ int rankwire_wait(const rankwire_channel &channel, unsigned part) {
    if (channel.version != RANKWIRE_CHANNEL_VERSION || part >= channel.parts) return RANKWIRE_ERR_ARGUMENT;
    const int code = channel.words_to_device <= 2 ? rankwire_wait_<2>(channel, part)
                                                  : rankwire_wait_<RANKWIRE_MAX_WORDS_>(channel, part);
    RANKWIRE_KEEP_ORDER_();
    return code;
}

#endif
