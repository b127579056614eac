/* A port of `partition` to C, and its round trip through opsem:
 *
 *     cc -O2 -o partition examples/c_port/partition.c
 *     opsem export partition --out cases
 *     ./partition cases && opsem check partition --results cases
 *
 * With -DTRUNCATING it has the usual fault of such a port, which the check finds. */
#include "cases.h"

static int64_t shard_of(int64_t key, int64_t shards) {
#ifdef TRUNCATING
    return llabs(key % shards);
#else
    return key % shards + (key % shards < 0 ? shards : 0); /* C's % rounds toward zero, and opsem's rounds down */
#endif
}

/* A counting sort. Shard p gets rows starts[p] to starts[p + 1] of `sorted`. `starts` has shards + 2 zeros. */
static void partition(const int64_t *keys, int64_t count, const char *rows, size_t row_bytes, int64_t shards,
                      int64_t *starts, char *sorted) {
    for (int64_t i = 0; i < count; i++) starts[shard_of(keys[i], shards) + 2]++;
    for (int64_t p = 0; p < shards; p++) starts[p + 2] += starts[p + 1];
    for (int64_t i = 0; i < count; i++)
        memcpy(sorted + starts[shard_of(keys[i], shards) + 1]++ * row_bytes, rows + i * row_bytes, row_bytes);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: partition DIR\n", stderr);
        return 2;
    }
    Export e = export_open(argv[1]);
    int number = 0;
    for (const char *test = json_first(json_member(e.index, "cases")); test; test = json_next(test), number++) {
        Tensor keys = tensor_argument(&e, test, "keys"), values = tensor_argument(&e, test, "values");
        if (strcmp(keys.dtype, "I64")) {
            fprintf(stderr, "this port takes I64 keys, not %s\n", keys.dtype);
            return 2;
        }
        int64_t shards = integer_argument(test, "shards"), count = keys.shape[0];
        size_t row_bytes = count ? values.bytes / count : 0;
        int64_t *starts = need(calloc(shards + 2, sizeof *starts), "starts");
        char *sorted = need(malloc(values.bytes + 1), "sorted");

        partition((const int64_t *)keys.data, count, values.data, row_bytes, shards, starts, sorted);

        for (int p = 0; p < shards; p++) {
            Tensor part = values;
            part.shape[0] = starts[p + 1] - starts[p];
            part.bytes = part.shape[0] * row_bytes;
            part.data = sorted + starts[p] * row_bytes;
            write_result(&e, number, p, &part);
        }
        free(starts);
        free(sorted);
    }
    export_close(&e);
    return 0;
}
