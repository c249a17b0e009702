// Moving rows to the two sides of a split. A block takes a tile, and keeps its rows in order. Tiles
// land in any order, which no integer sum can notice.

constexpr int OWN_ROWS = TILE_ROWS / THREADS;

// A thread's run of a tile. Bit `j` of `lefts` is set if `rows[j]` goes left.
struct Run {
    u32 rows[OWN_ROWS], lefts;
    i64 size;
};

// Writes the block's runs to `out`: the left side from its start, and the right one from its end.
// `sizes` counts the rows that each side has so far.
HELPER void write_sides(const Run& run, i64* sizes, u32* out, i64 n_rows) {
    __shared__ i64 starts[2];
    i64 n_left = __popc(run.lefts), own = (run.size - n_left) * TWO_TO_32 + n_left;
    RunningSum sums = block_scan(own);
    if (threadIdx.x == 0) starts[0] = add_atomically(sizes, sums.total & LOW_HALF);
    if (threadIdx.x == 1)
        starts[1] = n_rows - add_atomically(sizes + 1, sums.total >> 32) - (sums.total >> 32);
    __syncthreads();
    i64 before = sums.so_far - own;
    i64 left = starts[0] + (before & LOW_HALF), right = starts[1] + (before >> 32);
#pragma unroll
    for (int j = 0; j < OWN_ROWS; j++)
        if (j < run.size) out[(run.lefts >> j) & 1 ? left++ : right++] = run.rows[j];
}

HELPER i64 count_own_rows(i64 first, i64 n_rows) {
    return least<i64>(greatest<i64>(n_rows - first, 0), OWN_ROWS);
}

// Marks the rows of a `RowSample`, and lists them at the start of `root`.
KERNEL draw_rows(
    i64 n_rows, i64 first_id, i64 key, double chance, const double* chances, u8* is_sampled,
    i64* sizes, u32* root
) {
    i64 first = (i64)blockIdx.x * TILE_ROWS + threadIdx.x * OWN_ROWS;
    Run run = {{}, 0, count_own_rows(first, n_rows)};
#pragma unroll
    for (int j = 0; j < OWN_ROWS; j++) {
        if (j >= run.size) continue;
        i64 row = run.rows[j] = first + j;
        bool is_inside = uniform(key, first_id + row) < (chances ? chances[row] : chance);
        is_sampled[row] = is_inside;
        run.lefts |= is_inside << j;
    }
    write_sides(run, sizes, root, n_rows);
}

// Partitions each task's rows by its record: the sizes of the two sides, from 0, and then a split.
KERNEL partition_rows(
    const Task* tasks, i64 n_tasks, const u8* bins, i64 n_rows, const i64* high_rows,
    i64* records, i64 record_size, u32* order
) {
    i64 index = find_task(tasks, n_tasks, blockIdx.x);
    Task task = tasks[index];
    i64* record = records + index * record_size;
    if (record[SPLIT + GAIN] == 0) return;
    i64 first = (blockIdx.x - task.first_tile) * TILE_ROWS + threadIdx.x * OWN_ROWS;
    Run run = {{}, 0, count_own_rows(first, task.n_rows)};
#pragma unroll
    for (int j = 0; j < OWN_ROWS; j++) {
        if (j >= run.size) continue;
        run.rows[j] = order[task.source + first + j];
        run.lefts |= goes_left(record + SPLIT, {bins, n_rows, high_rows}, run.rows[j]) << j;
    }
    write_sides(run, record, order + task.target, task.n_rows);
}
