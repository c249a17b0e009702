// The kernels that read a block of (features, rows) values: binning and prediction.

// The float32 nearest to `x`. CuPy has subnormal ones flushed to 0, so those are rounded by hand.
HELPER double round_to_float32(double x) {
    return fabs(x) < 0x1p-126 ? (x + 0x1.8p-97) - 0x1.8p-97 : (double)(float)x;
}

// `BinMapper.bin_block`, with a thread for each row.
KERNEL bin_values(
    const double* values, i64 n_features, i64 n_rows, const double* edges, const i64* high_rows,
    u8* bins, u8* marks
) {
    FOR_EACH(row, n_rows) {
        bool is_unstable = false;
        for (i64 feature = 0; feature < n_features; feature++) {
            const double* own = edges + feature * N_BINS;
            double x = values[feature * n_rows + row];
            int bin = 0;
            if (x == x && high_rows[feature]) {
                bin = (int)x + 1;
            } else if (x == x) {
                for (int step = N_BINS / 2; step; step /= 2)
                    bin += own[bin + step - 1] < x ? step : 0;
                double rounded = round_to_float32(x);
                is_unstable |= (bin > 0 && rounded <= own[bin - 1]) || rounded > own[bin];
                bin++;
            }
            bins[feature * n_rows + row] = bin;
            if (high_rows[feature]) bins[high_rows[feature] * n_rows + row] = bin >> 8;
        }
        marks[row] = is_unstable;
    }
}

// A row of the `splits` of `Forest.routing`.
struct Node {
    i64 left, feature, mask_row, missing_left;
};

// Writes the scores of the output `blockIdx.y`: its base score, plus its trees' values in order.
KERNEL predict(
    const double* values, i64 n_rows, const i64* roots, i64 n_trees, const Node* nodes,
    const double* thresholds, const u8* masks, i64 mask_size, const i64* first_outputs,
    const double* leaf_values, i64 tree_width, const double* base_scores, double* scores
) {
    FOR_EACH(row, n_rows) {
        double score = base_scores[blockIdx.y];
        for (i64 tree = 0; tree < n_trees; tree++) {
            i64 root = roots[tree], at = root, k = blockIdx.y - first_outputs[root];
            if (k < 0 || k >= tree_width) continue;
            for (Node node = nodes[at]; node.left; node = nodes[at]) {
                double x = values[node.feature * n_rows + row];
                const u8* mask = masks + node.mask_row * mask_size;
                bool is_left = x != x ? node.missing_left != 0
                    : node.mask_row ? (mask[(int)x / 8] >> (int)x % 8) & 1
                    : x <= thresholds[at];
                at = root + node.left + !is_left;
            }
            score += leaf_values[at * tree_width + k];
        }
        scores[blockIdx.y * n_rows + row] = score;
    }
}
