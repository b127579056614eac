/* Reads what `opsem export` wrote, and writes results.safetensors beside it. docs/porting.md gives the format.
 * C99, for a little-endian machine. It trusts its input, which `opsem check --results` verifies. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char dtype[8];
    int rank;
    int64_t shape[64];
    size_t bytes;
    const char *data; /* row-major, and aligned for its dtype */
} Tensor;

typedef struct {
    const char *folder, *index, *tensors;
    FILE *header, *data; /* the results so far, which go into one file at the end */
} Export;

static void *need(void *thing, const char *what) {
    if (!thing) {
        perror(what);
        exit(2);
    }
    return thing;
}

/* JSON is read in place: a value is a pointer to its first character. */

static const char *json_blank(const char *p) { return p + strspn(p, " \t\r\n"); }

static const char *json_after(const char *p) {
    int depth = 0;
    do {
        if (*p == '"') {
            for (p++; *p != '"'; p++) p += *p == '\\';
            p++;
        } else if (strchr("{[]}", *p)) {
            depth += *p == '{' || *p == '[' ? 1 : -1;
            p++;
        } else {
            p += strcspn(p, depth ? "\"{[]}" : ",]} \t\r\n");
        }
    } while (depth);
    return json_blank(p);
}

/* The first item of an array, and the one after an item. NULL at the end. */
static const char *json_first(const char *p) { return strchr("]}", *(p = json_blank(p + 1))) ? NULL : p; }
static const char *json_next(const char *p) { return strchr("]}", *(p = json_after(p))) ? NULL : json_blank(p + 1); }

static const char *json_member(const char *object, const char *name) {
    size_t length = strlen(name);
    for (const char *key = json_first(object); key; key = json_next(json_next(key)))
        if (!strncmp(key + 1, name, length) && key[length + 1] == '"') return json_next(key);
    fprintf(stderr, "the export has no \"%s\"\n", name);
    exit(2);
}

static FILE *open_in(const char *folder, const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return need(fopen(path, mode), path);
}

static const char *read_whole(const char *folder, const char *name) {
    FILE *file = open_in(folder, name, "rb");
    fseek(file, 0, SEEK_END);
    size_t size = ftell(file);
    char *bytes = need(calloc(size + 1, 1), name);
    rewind(file);
    if (fread(bytes, 1, size, file) != size) need(NULL, name);
    fclose(file);
    return bytes;
}

static Export export_open(const char *folder) {
    Export e = {folder, read_whole(folder, "cases.json"), read_whole(folder, "tensors.safetensors"),
                need(tmpfile(), "tmpfile"), need(tmpfile(), "tmpfile")};
    fclose(open_in(folder, "results.safetensors", "wb")); /* so that a crash leaves no results of an earlier build */
    const char *id = json_member(e.index, "id");
    fprintf(e.header, "{\"__metadata__\":{\"id\":\"%.*s\"}", (int)strcspn(id + 1, "\""), id + 1);
    return e;
}

static int64_t integer_argument(const char *test, const char *name) {
    return strtoll(json_member(json_member(test, "arguments"), name), NULL, 10);
}

static Tensor tensor_argument(const Export *e, const char *test, const char *name) {
    Tensor t = {0};
    char key[256] = "";
    uint64_t header_length;
    memcpy(&header_length, e->tensors, 8);
    const char *quoted = json_member(json_member(json_member(test, "arguments"), name), "tensor");
    memcpy(key, quoted, strcspn(quoted + 1, "\"") + 2);
    const char *element = json_next(need(strstr(e->tensors + 8, key), key));
    sscanf(json_member(element, "dtype"), "\"%7[^\"]", t.dtype);
    for (const char *size = json_first(json_member(element, "shape")); size; size = json_next(size))
        t.shape[t.rank++] = strtoll(size, NULL, 10);
    const char *start = json_first(json_member(element, "data_offsets"));
    t.data = e->tensors + 8 + header_length + strtoll(start, NULL, 10);
    t.bytes = strtoll(json_next(start), NULL, 10) - strtoll(start, NULL, 10);
    return t;
}

static void write_result(Export *e, int test, int position, const Tensor *t) {
    long start = ftell(e->data);
    fwrite(t->data, 1, t->bytes, e->data);
    fprintf(e->header, ",\"%d.results.%d\":{\"dtype\":\"%s\",\"shape\":[", test, position, t->dtype);
    for (int axis = 0; axis < t->rank; axis++) fprintf(e->header, axis ? ",%lld" : "%lld", (long long)t->shape[axis]);
    fprintf(e->header, "],\"data_offsets\":[%ld,%ld]}", start, ftell(e->data));
}

static void export_close(Export *e) {
    FILE *results = open_in(e->folder, "results.safetensors", "wb"), *parts[] = {e->header, e->data};
    fputc('}', e->header);
    uint64_t header_length = ftell(e->header);
    fwrite(&header_length, 8, 1, results);
    for (int k = 0; k < 2; k++) {
        char block[1 << 16];
        rewind(parts[k]);
        for (size_t size; (size = fread(block, 1, sizeof block, parts[k]));) fwrite(block, 1, size, results);
    }
    if (ferror(results) | fclose(results)) need(NULL, "results.safetensors");
}
