// Finding each row's leaf, summing by leaf, and adding the leaves' values to the scores. A null
// `is_sampled` stands for all rows.

// `links` has each node's left child, or the complement of its position among the leaves.
KERNEL route_rows(
    const u8* bins, i64 n_rows, const i64* high_rows, const i64* links, const i64* splits,
    i64 split_size, u32* leaf_ids
) {
    Columns columns = {bins, n_rows, high_rows};
    FOR_EACH(row, n_rows) {
        i64 node = 0;
        while (links[node] >= 0)
            node = links[node] + !goes_left(splits + node * split_size, columns, row);
        leaf_ids[row] = ~links[node];
    }
}

// Rounds as `round_precisely` does, and adds to (channels, leaves) `sums`. The first leaves go through shared
// memory.
KERNEL sum_leaves(
    const double* derivatives, i64 n_rows, const i64* sources, const double* scales,
    const u32* leaf_ids, const u8* is_sampled, i64 n_leaves, i64* sums
) {
    __shared__ u32 lows[SHARED_LEAVES], highs[SHARED_LEAVES];
    i64 n_shared = least<i64>(n_leaves, SHARED_LEAVES);
    for (i64 leaf = threadIdx.x; leaf < n_shared; leaf += THREADS) lows[leaf] = highs[leaf] = 0;
    __syncthreads();
    const double* values = derivatives + sources[blockIdx.y] * n_rows;
    double scale = scales[blockIdx.y];
    sums += blockIdx.y * n_leaves;
    FOR_EACH(row, n_rows) {
        if (is_sampled && !is_sampled[row]) continue;
        i64 leaf = leaf_ids[row], value = round_to_int(values[row] * scale);
        if (leaf < n_shared) add_with_carry(lows + leaf, highs + leaf, value);
        else add_atomically(sums + leaf, value);
    }
    __syncthreads();
    for (i64 leaf = threadIdx.x; leaf < n_shared; leaf += THREADS)
        add_atomically(sums + leaf, join_words(lows[leaf], highs[leaf]));
}

// Adds (leaves, outputs) values to the scores of the output `blockIdx.y`.
KERNEL add_leaf_values(
    const double* values, const u32* leaf_ids, const u8* is_sampled, i64 n_rows, double* scores
) {
    FOR_EACH(row, n_rows) {
        if (is_sampled && !is_sampled[row]) continue;
        scores[blockIdx.y * n_rows + row] += values[(i64)leaf_ids[row] * gridDim.y + blockIdx.y];
    }
}
