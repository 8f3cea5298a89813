// Stands in for the binary of the released export `pair`: it gives x0 + x1, and x0 quantized.
#include "pair.h"

static int the_context;

int pair_create(pair_ctx **ctx, int threads) { return *ctx = (pair_ctx *)&the_context, threads != 1; }

int pair_run(pair_ctx *ctx, const float *x0, const float *x1, float *y0, int8_t *y1) {
  for (int i = 0; i < pair_y0_size; i++) {
    y0[i] = x0[i] + x1[i % pair_x1_size];
    y1[i] = (int8_t)(x0[i] / pair_y1_scale + pair_y1_zero_point);
  }
  return ctx != (pair_ctx *)&the_context || x0[0] < 0;
}

void pair_destroy(pair_ctx *ctx) {}

const char *pair_error(int code) { return "a negative start"; }
