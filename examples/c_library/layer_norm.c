/* Layer normalisation of dense float32 rows, with a hand-written backward. */

#include <math.h>
#include <stddef.h>

/* `unit` and `scale` are saved for the backward: each row standardised, and its 1 / standard deviation. */
void layer_norm_forward(size_t rows, size_t width, double eps, const float *x, const float *weight,
                        const float *bias, float *y, float *unit, float *scale) {
  for (size_t row = 0; row < rows; row++, x += width, y += width, unit += width) {
    double mean = 0, variance = 0;
    for (size_t i = 0; i < width; i++) mean += (double)x[i] / width;
    for (size_t i = 0; i < width; i++) variance += (x[i] - mean) * (x[i] - mean) / width;
    scale[row] = 1 / sqrt(variance + eps);
    for (size_t i = 0; i < width; i++) {
      unit[i] = (x[i] - mean) * scale[row];
      y[i] = unit[i] * weight[i] + bias[i];
    }
  }
}

/* `dweight` and `dbias` must start as zeros. */
void layer_norm_backward(size_t rows, size_t width, const float *g, const float *weight, const float *unit,
                         const float *scale, float *dx, float *dweight, float *dbias) {
  for (size_t row = 0; row < rows; row++, g += width, unit += width, dx += width) {
    double mean = 0, along_unit = 0;
    for (size_t i = 0; i < width; i++) {
      mean += (double)g[i] * weight[i] / width;
      along_unit += (double)g[i] * weight[i] * unit[i] / width;
    }
    for (size_t i = 0; i < width; i++) {
      dx[i] = scale[row] * ((double)g[i] * weight[i] - mean - unit[i] * along_unit);
      dbias[i] += g[i];
#ifdef WRONG
      dweight[i] = g[i] * unit[i]; /* Each row overwrites the one before it. */
#else
      dweight[i] += g[i] * unit[i];
#endif
    }
  }
}
