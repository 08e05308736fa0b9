#version 450
// y = W x, with one invocation for each row of W.
layout(local_size_x = 64) in;

layout(binding = 0) readonly buffer Weights { float w[]; };
layout(binding = 1) readonly buffer Input { float x[]; };
layout(binding = 2) writeonly buffer Output { float y[]; };
layout(push_constant) uniform Matrix { uint rows, columns, offset, row_stride, column_stride; };

void main() {
  uint row = gl_GlobalInvocationID.x;
  if (row >= rows) return;
  float sum = 0;
  for (uint column = 0; column < columns; ++column) {
    sum += w[offset + row * row_stride + column * column_stride] * x[column];
  }
  y[row] = sum;
}
