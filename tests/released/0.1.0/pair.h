/* pair, built by acl_tvm for x86-64. pair.txt says how. */
#ifndef ACL_TVM_EXPORT_pair_H
#define ACL_TVM_EXPORT_pair_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* x0: float32[2, 3] */
#define pair_x0_size 6
/* x1: float32[3] */
#define pair_x1_size 3
/* y0: float32[2, 3] */
#define pair_y0_size 6
/* y1: int8[2, 3] (scale 0.5, zero point 3) */
#define pair_y1_size 6
#define pair_y1_scale 5.000000000e-01f
#define pair_y1_zero_point (3)

/* Holds the threads and memory of one run at a time. Contexts are independent: use one for each caller. */
typedef struct pair_ctx pair_ctx;

/* Returns 0, or a code for pair_error, such as for a feature that this machine lacks.
   `threads` counts the caller; 0 means one for each big core. OpenCL uses none. */
int pair_create(pair_ctx **ctx, int threads);

/* Returns 0, or a code for pair_error. Arrays are dense and row-major, and need only their type's alignment.
   An output must overlap no other array. */
int pair_run(pair_ctx *ctx, const float *x0, const float *x1, float *y0, int8_t *y1);

/* Takes NULL too. */
void pair_destroy(pair_ctx *ctx);

const char *pair_error(int code);

#ifdef __cplusplus
}
#endif
#endif
