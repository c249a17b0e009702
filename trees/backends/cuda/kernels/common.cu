// What all kernels share. `source.py` puts the constants before this file, and the others after it.
//
// Every block has THREADS threads, and every parameter takes 8 bytes. Floating-point code repeats
// the operations of the CPU's kernels in their order, and is compiled without contraction.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned u32;
typedef unsigned char u8;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define HELPER static __device__ __forceinline__
// Shares the numbers below `n` out among the threads of a row of the grid.
#define FOR_EACH(i, n) \
    for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < (n); i += (i64)gridDim.x * THREADS)

constexpr i64 LOW_HALF = 0xFFFFFFFF;
constexpr i64 TWO_TO_32 = LOW_HALF + 1;
constexpr double ROUNDER = 0x1.8p52;
// A block sums or compares in GROUP groups of GROUP threads.
constexpr int GROUP = 16;
static_assert(GROUP * GROUP == THREADS, "the groups must fill a block");

template <class T> HELPER T least(T a, T b) { return b < a ? b : a; }
template <class T> HELPER T greatest(T a, T b) { return b > a ? b : a; }
HELPER i64 to_bits(double x) { return __double_as_longlong(x); }
HELPER double from_bits(i64 bits) { return __longlong_as_double(bits); }
HELPER double infinity() { return from_bits(0x7FF0000000000000); }
HELPER i64 add_atomically(i64* sum, i64 value) { return (i64)atomicAdd((u64*)sum, (u64)value); }

// The nearest integer, for |x| < 2**51.
HELPER i64 round_to_int(double x) { return (i64)((u64)to_bits(x + ROUNDER) - to_bits(ROUNDER)); }

HELPER double power_of_two(i64 exponent) { return from_bits((i64)((u64)(exponent + 1023) << 52)); }

// `exp` of core/cpu/portable.py.
HELPER double portable_exp(double x) {
    x = x < -746.0 ? -746.0 : x;
    x = x > 710.0 ? 710.0 : x;
    double k = (x * 1.4426950408889634 + ROUNDER) - ROUNDER;
    double r = (x - k * 6.93147180369123816490e-01) - k * 1.90821492927058770002e-10;
    double r2 = r * r, r4 = r2 * r2;
    double low = (1.0 / 2 + 1.0 / 6 * r) + (1.0 / 24 + 1.0 / 120 * r) * r2;
    double middle = (1.0 / 720 + 1.0 / 5040 * r) + (1.0 / 40320 + 1.0 / 362880 * r) * r2;
    double high = (1.0 / 3628800 + 1.0 / 39916800 * r)
        + (1.0 / 479001600 + 1.0 / 6227020800 * r) * r2;
    double series = 1.0 + (r + r2 * (low + r4 * (middle + r4 * high)));
    i64 half = round_to_int(k * 0.5);
    return series * power_of_two(half) * power_of_two(round_to_int(k) - half);
}

// `hash32` and `uniform` of core/hashing.py.
HELPER u32 hash32(i64 key, i64 index) {
    u32 state = (u32)index * 0x9E3779B9u + (u32)key;
    state = (state ^ (state >> 16)) * 0x85EBCA6Bu;
    state = (state ^ (state >> 13)) * 0xC2B2AE35u;
    return state ^ (state >> 16);
}

HELPER double uniform(i64 key, i64 index) {
    u64 state = (u64)key + (u64)index * 0x9E3779B97F4A7C15ull;
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ull;
    state = (state ^ (state >> 27)) * 0x94D049BB133111EBull;
    return (double)(i64)((state ^ (state >> 31)) >> 11) * 0x1p-53;
}

// Adds to a sum in shared memory that is kept as two words, since only atomics of 32 bits are
// native there.
HELPER void add_with_carry(u32* low, u32* high, i64 value) {
    u32 before = atomicAdd(low, (u32)value);
    atomicAdd(high, (u32)(value >> 32) + (before + (u32)value < before));
}

HELPER i64 join_words(u32 low, u32 high) { return (i64)((u64)high << 32 | low); }

// The greatest of the block's values. All its threads call this together.
HELPER i64 block_max(i64 value) {
    __shared__ i64 values[THREADS], groups[GROUP];
    values[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x < GROUP) {
        for (int j = 1; j < GROUP; j++) value = greatest(value, values[threadIdx.x + j * GROUP]);
        groups[threadIdx.x] = value;
    }
    __syncthreads();
    for (int j = 0; j < GROUP; j++) value = greatest(value, groups[j]);
    return value;
}

HELPER i64 block_min(i64 value) { return -block_max(-value); }

struct RunningSum {
    i64 so_far, total;
};

// The sums of the values up to this thread's, and of all. All threads call this together.
HELPER RunningSum block_scan(i64 value) {
    __shared__ i64 values[GROUP][GROUP + 1], groups[GROUP];  // The padding keeps banks apart.
    int group = threadIdx.x / GROUP, member = threadIdx.x % GROUP;
    values[group][member] = value;
    __syncthreads();
    if (group == 0) {
        i64 sum = 0;
        for (int j = 0; j < GROUP; j++) values[member][j] = sum += values[member][j];
        groups[member] = sum;
    }
    __syncthreads();
    RunningSum sums = {values[group][member], 0};
    for (int j = 0; j < GROUP; j++) {
        if (j == group) sums.so_far += sums.total;
        sums.total += groups[j];
    }
    return sums;
}

// A node's rows, which are cut into tiles: one for each block. `RowPartition` lists these.
struct Task {
    i64 first_tile, source, n_rows, target;
};

// The position of the task that a tile belongs to.
HELPER i64 find_task(const Task* tasks, i64 n_tasks, i64 tile) {
    i64 low = 0, high = n_tasks;
    while (high - low > 1) {
        i64 middle = (low + high) / 2;
        (tasks[middle].first_tile <= tile ? low : high) = middle;
    }
    return low;
}

// A table's (features, rows) bins. `high_rows` is that of the `BinMapper`.
struct Columns {
    const u8* bins;
    i64 n_rows;
    const i64* high_rows;
};

HELPER int read_bin(Columns columns, i64 feature, i64 row) {
    i64 high_row = columns.high_rows[feature];
    int high = high_row ? columns.bins[high_row * columns.n_rows + row] : 0;
    return high << 8 | columns.bins[feature * columns.n_rows + row];
}

HELPER bool goes_left(const i64* split, Columns columns, i64 row) {
    int bin = read_bin(columns, split[FEATURE], row);
    return (split[MASK + (bin >> 6)] >> (bin & 63)) & 1;
}
