// Copies bytes between two layouts. After a change, run build-ptx.sh; kernel.rs mirrors the structs.
//
// The message is cut into cells of 16 bytes, one to a thread. A thread reads its cell into
// registers and writes it out again, each side with the widest accesses that its own addresses
// allow. Any phase, depth and grid give the same bytes; they only decide the speed.

typedef unsigned long long u64;
typedef long long i64;

// Divides numbers below 2^63 by `value` with one multiplication.
struct Divisor {
    u64 value, magic, shift;
};

struct Piece {
    i64 offset;
    u64 end;
};

struct Dimension {
    Divisor count;
    i64 stride;
};

struct Side {
    u64 base, skip;
    u64 pieces;     // none for contiguous bytes; the offset of a single one is part of `base`
    u64 table;      // the address of the pieces, if there are several
    u64 numbered;   // whether the table has 32-bit page numbers in place of pieces
    Divisor unit;   // the bytes in one repetition of the pieces
    Divisor piece;  // the bytes in each piece, or zero if they differ
    u64 rank;
    Dimension dimensions[8];
};

struct Job {
    u64 len;
    u64 phase;  // the first cell starts this many bytes before the message
    u64 depth;  // the cells of one thread, a warp's width apart: 1 or DEEP
    Side to, from;
};

// An address, and how many bytes of the message follow it without a gap.
struct Run {
    u64 address, left;
};

constexpr unsigned CELL = 16, WARP = 32, DEEP = 4;

static __device__ __forceinline__ u64 divide(u64 number, const Divisor &by) {
    return __umul64hi(by.magic, number << 1) >> by.shift;
}

static __device__ __forceinline__ Run locate(const Side &side, u64 at) {
    u64 address = side.base;
    at += side.skip;
    if (side.pieces == 0) return {address + at, ~0ull};
    if (side.rank > 0) {
        u64 repetition = divide(at, side.unit);
        at -= repetition * side.unit.value;
        unsigned last = side.rank - 1;
#pragma unroll 1
        for (unsigned d = 0; d < last; d++) {
            u64 outer = divide(repetition, side.dimensions[d].count);
            address += (repetition - outer * side.dimensions[d].count.value) * side.dimensions[d].stride;
            repetition = outer;
        }
        address += repetition * side.dimensions[last].stride;
    }
    if (side.pieces == 1) return {address + at, side.unit.value - at};
    const Piece *table = (const Piece *)side.table;
    if (side.piece.value != 0) {
        u64 index = divide(at, side.piece);
        at -= index * side.piece.value;
        address += side.numbered ? __ldg((const unsigned *)side.table + index) * side.piece.value
                                 : __ldg(&table[index].offset);
        return {address + at, side.piece.value - at};
    }
    u64 low = 0, high = side.pieces - 1, start = 0, end = side.unit.value;
#pragma unroll 1
    while (low < high) {
        u64 middle = (low + high) / 2, bound = __ldg(&table[middle].end);
        if (bound <= at) low = middle + 1, start = bound;
        else high = middle, end = bound;
    }
    return {address + __ldg(&table[low].offset) + (at - start), end - at};
}

// The widest access that is aligned both in memory and in the cell, and stays within both.
static __device__ __forceinline__ unsigned widest(const Run &run, unsigned done, unsigned len) {
    unsigned room = run.left < len - done ? (unsigned)run.left : len - done;
    unsigned bits = (unsigned)run.address | done | 0x80000000u >> __clz(room);
    return bits & -bits;
}

static __device__ __forceinline__ ulonglong2 gather(const Side &side, Run run, u64 at, unsigned len) {
    ulonglong2 cell = {0, 0};
#pragma unroll 1
    for (unsigned done = 0;;) {
        unsigned step = widest(run, done, len);
        if (step == 16) return *(const ulonglong2 *)run.address;
        u64 bytes = step == 8   ? *(const u64 *)run.address
                    : step == 4 ? *(const unsigned *)run.address
                    : step == 2 ? *(const unsigned short *)run.address
                                : *(const unsigned char *)run.address;
        if (done < 8) cell.x |= bytes << 8 * done;
        else cell.y |= bytes << 8 * (done - 8);
        if ((done += step) == len) return cell;
        run = run.left > step ? Run{run.address + step, run.left - step} : locate(side, at + done);
    }
}

static __device__ __forceinline__ void scatter(const Side &side, Run run, u64 at, unsigned len, ulonglong2 cell) {
#pragma unroll 1
    for (unsigned done = 0;;) {
        unsigned step = widest(run, done, len);
        u64 bytes = (done < 8 ? cell.x : cell.y) >> 8 * (done % 8);
        if (step == 16) *(ulonglong2 *)run.address = cell;
        else if (step == 8) *(u64 *)run.address = bytes;
        else if (step == 4) *(unsigned *)run.address = bytes;
        else if (step == 2) *(unsigned short *)run.address = bytes;
        else *(unsigned char *)run.address = bytes;
        if ((done += step) == len) return;
        run = run.left > step ? Run{run.address + step, run.left - step} : locate(side, at + done);
    }
}

extern "C" __global__ void __launch_bounds__(256) rankwire_copy(const Job job) {
    const unsigned depth = job.depth, row = WARP * CELL;
    const u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    const u64 sweep = (u64)gridDim.x * blockDim.x * CELL * depth;
    i64 first = thread / WARP * row * depth + threadIdx.x % WARP * CELL - job.phase;
#pragma unroll 1
    for (; first < (i64)job.len; first += sweep) {
#pragma unroll 1
        for (unsigned turn = 0; turn < depth; turn++) {
            const i64 start = first + turn * row;
            if (start >= (i64)job.len) break;
            const u64 at = start < 0 ? 0 : start, left = job.len - at;
            const Run from = locate(job.from, at), to = locate(job.to, at);

            // Within long aligned runs, all of a thread's loads are in flight at once.
            constexpr unsigned REACH = ((DEEP - 1) * WARP + 1) * CELL;
            if (depth == DEEP && turn == 0 && start >= 0 && left >= REACH &&
                from.left >= REACH && to.left >= REACH && (from.address | to.address) % CELL == 0) {
                uint4 cells[DEEP];
                for (unsigned i = 0; i < DEEP; i++) cells[i] = ((const uint4 *)from.address)[i * WARP];
                for (unsigned i = 0; i < DEEP; i++) ((uint4 *)to.address)[i * WARP] = cells[i];
                break;
            }

            const unsigned cell = start + CELL - at, len = left < cell ? (unsigned)left : cell;
            scatter(job.to, to, at, len, gather(job.from, from, at, len));
        }
    }
}
