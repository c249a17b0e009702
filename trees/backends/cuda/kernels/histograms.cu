// Building histograms, in the layout that `HistogramLayout` describes. A block sums one channel of
// one strip for a tile of rows in shared memory, and then adds that to the node's slot.

// One row's bins of STRIP features. A row's strips are adjacent.
struct alignas(16) Strip {
    u64 low, high;
};
static_assert(sizeof(Strip) == STRIP, "a strip has a byte for each feature");

// A row of `HistogramLayout.spans`.
struct Span {
    i64 share, stride, offset, n_bins;
};

// Copies these features of (features, rows) `bins` into the strip `blockIdx.y` of each row.
KERNEL fill_strips(const u8* bins, i64 n_rows, const i64* features, i64 n_features, Strip* strips) {
    FOR_EACH(row, n_rows) {
        Strip strip = {0, 0};
#pragma unroll
        for (int j = 0; j < STRIP; j++) {
            i64 position = blockIdx.y * STRIP + j;
            u64 bin = position < n_features ? bins[features[position] * n_rows + row] : 0;
            (j < 8 ? strip.low : strip.high) |= bin << (8 * (j & 7));
        }
        strips[row * gridDim.y + blockIdx.y] = strip;
    }
}

// Where the channel `blockIdx.y` of a node goes. A large node's packed sums fill two slots.
struct Slot {
    i64 index, n_slots;
    bool unpacks;
};

HELPER Slot find_slot(const i64* first_slots, i64 n_tasks, i64 task) {
    bool is_large = first_slots[task + 1] - first_slots[task] > gridDim.y;
    i64 index = first_slots[task] + blockIdx.y + (is_large && blockIdx.y > 0);
    return {index, first_slots[n_tasks], is_large && blockIdx.y == 0};
}

HELPER void add_to_slot(i64* out, Slot slot, const Span& span, int bin, i64 value) {
    i64* sum = out + span.share * slot.n_slots + slot.index * span.stride + span.offset + bin;
    add_atomically(sum, slot.unpacks ? value >> 32 : value);
    if (slot.unpacks) add_atomically(sum + span.stride, value & LOW_HALF);
}

// The channel after those of `quantized` counts rows. Neighbouring blocks take the strips of one
// tile, so that they find its rows in the L2 cache. No tile has so many that packed sums overflow.
KERNEL add_rows(
    const Task* tasks, i64 n_tasks, i64 tile_rows, const u32* order, const i64* quantized,
    i64 n_channels, i64 n_rows, const i64* first_slots, const Span* spans, i64 n_features,
    const Strip* strips, i64* out
) {
    // For each bin, the features' low words and then their high ones: a word for each bank.
    __shared__ u32 sums[N_BINS * 2 * STRIP];
    for (int i = threadIdx.x; i < N_BINS * 2 * STRIP; i += THREADS) sums[i] = 0;
    __syncthreads();
    u32 n_strips = (n_features + STRIP - 1) / STRIP;
    i64 tile = blockIdx.x / n_strips, strip = blockIdx.x % n_strips;
    i64 index = find_task(tasks, n_tasks, tile);
    Task task = tasks[index];
    i64 start = (tile - task.first_tile) * tile_rows, stop = least(start + tile_rows, task.n_rows);
    int width = least<i64>(STRIP, n_features - strip * STRIP);
    bool is_count = blockIdx.y == n_channels, carries = n_channels > 1 && !is_count;
    // The lanes of a warp begin at different features, and its halves at different words. So they
    // never meet in a bank, even if all their rows have the same bins.
    int turn = threadIdx.x & STRIP;
    for (i64 i = start + threadIdx.x; i < stop; i += THREADS) {
        i64 row = order[task.source + i];
        i64 value = is_count ? 1 : quantized[blockIdx.y * n_rows + row];
        Strip bins = strips[row * n_strips + strip];
        u32 first = turn ? value >> 32 : value, second = turn ? value : value >> 32;
#pragma unroll
        for (int step = 0; step < STRIP; step++) {
            int j = (threadIdx.x + step) % STRIP;
            if (j >= width) continue;
            u8 bin = (j < 8 ? bins.low : bins.high) >> (8 * (j & 7));
            u32* cell = sums + bin * 2 * STRIP + j;
            if (carries) {
                add_with_carry(cell, cell + STRIP, value);
            } else {
                atomicAdd(cell + turn, first);
                atomicAdd(cell + (STRIP - turn), second);
            }
        }
    }
    __syncthreads();
    Slot slot = find_slot(first_slots, n_tasks, index);
    for (int i = threadIdx.x; i < N_BINS * STRIP; i += THREADS) {
        int j = i / 4 % STRIP, bin = i / (4 * STRIP) * 4 + i % 4;  // Four sums are one transaction.
        i64 value = join_words(sums[bin * 2 * STRIP + j], sums[bin * 2 * STRIP + STRIP + j]);
        if (value) add_to_slot(out, slot, spans[strip * STRIP + j], bin, value);
    }
}

// `add_rows` for two-byte features, whose sums do not fit shared memory.
KERNEL add_two_byte_rows(
    const Task* tasks, i64 n_tasks, i64 tile_rows, const u32* order, const i64* quantized,
    i64 n_channels, i64 n_rows, const i64* first_slots, const Span* spans, i64 n_features,
    const i64* features, const u8* bins, const i64* high_rows, i64* out
) {
    i64 index = find_task(tasks, n_tasks, blockIdx.x);
    Task task = tasks[index];
    Slot slot = find_slot(first_slots, n_tasks, index);
    Columns columns = {bins, n_rows, high_rows};
    i64 start = (blockIdx.x - task.first_tile) * tile_rows;
    for (i64 i = start + threadIdx.x; i < least(start + tile_rows, task.n_rows); i += THREADS) {
        i64 row = order[task.source + i];
        i64 value = blockIdx.y == n_channels ? 1 : quantized[blockIdx.y * n_rows + row];
        for (i64 j = 0; j < n_features; j++)
            add_to_slot(out, slot, spans[j], read_bin(columns, features[j], row), value);
    }
}
