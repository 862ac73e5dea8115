// The logistic regression of pymc_cases.py.
functions {
  real rows_lpmf(array[] int y, int start, int end, data matrix x, vector beta, real base) {
    return bernoulli_logit_glm_lupmf(y | x[start:end], base, beta);
  }
}
data {
  int<lower=1> rows;
  int<lower=1> features;
  matrix[rows, features] x;
  array[rows] int<lower=0, upper=1> y;
  int<lower=1> grainsize;
}
parameters {
  vector[features] beta;
  real base;
}
model {
  beta ~ std_normal();
  base ~ std_normal();
  target += reduce_sum(rows_lupmf, y, grainsize, x, beta, base);
}
