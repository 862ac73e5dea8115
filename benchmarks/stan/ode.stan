// The pharmacokinetic model of pymc_cases.py, with the same fixed steps of RK4.
functions {
  // The subjects' effects are the sliced argument, so that a thread copies only its own.
  real subjects_lpdf(array[] vector eta, int start, int end, data vector dose,
                     data array[] vector log_y, data real dt, data int stride,
                     vector typical, vector omega, real km, real sigma) {
    int samples = rows(log_y[1]);
    real half = dt / 2;
    real sixth = dt / 6;
    real total = 0;
    for (i in 1:(end - start + 1)) {
      vector[3] own = exp(fma(omega, eta[i], typical));
      real ka = own[1];
      real vmax = own[2];
      real volume = own[3];
      real gut = dose[start + i - 1] / volume;
      real blood = 0;
      vector[samples] predicted;
      for (j in 1:samples) {
        for (step in 1:stride) {
          // a is the rate of absorption and b the slope in the blood. fma records one node for two.
          real a1 = ka * gut;
          real b1 = a1 - vmax * blood / (km + blood);
          real c2 = fma(half, b1, blood);
          real a2 = ka * fma(-half, a1, gut);
          real b2 = a2 - vmax * c2 / (km + c2);
          real c3 = fma(half, b2, blood);
          real a3 = ka * fma(-half, a2, gut);
          real b3 = a3 - vmax * c3 / (km + c3);
          real c4 = fma(dt, b3, blood);
          real a4 = ka * fma(-dt, a3, gut);
          real b4 = a4 - vmax * c4 / (km + c4);
          gut = fma(-sixth, fma(2, a2 + a3, a1 + a4), gut);
          blood = fma(sixth, fma(2, b2 + b3, b1 + b4), blood);
        }
        predicted[j] = blood;
      }
      total += std_normal_lupdf(eta[i]) + normal_lupdf(log_y[start + i - 1] | log(predicted), sigma);
    }
    return total;
  }
}
data {
  int<lower=1> subjects;
  int<lower=1> samples;
  int<lower=1> stride;
  real<lower=0> dt;
  vector[3] centre;
  vector[subjects] dose;
  array[subjects] vector[samples] y;
  int<lower=1> grainsize;
}
transformed data {
  array[subjects] vector[samples] log_y = log(y);
}
parameters {
  vector[3] typical;
  vector<lower=0>[3] omega;
  real<lower=0> km;
  real<lower=0> sigma;
  array[subjects] vector[3] eta;
}
model {
  typical ~ normal(centre, 0.5);
  omega ~ normal(0, 0.3);
  km ~ lognormal(1, 0.5);
  sigma ~ normal(0, 0.3);
  target += reduce_sum(subjects_lupdf, eta, grainsize, dose, log_y, dt, stride, typical, omega, km,
                       sigma);
}
