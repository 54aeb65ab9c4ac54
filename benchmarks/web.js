// Runs a float and a quantized model on onnxruntime-web's WebAssembly build. targets.py calls it.
const fs = require("fs");
const ort = require("onnxruntime-web");

async function main({ paths, feeds, rounds, output }) {
  ort.env.wasm.numThreads = 1;
  const sessions = [];
  for (const path of paths) sessions.push(await ort.InferenceSession.create(fs.readFileSync(path)));
  const tensors = (feed) =>
    Object.fromEntries(
      feed.map(({ name, type, shape, file }) => {
        const bytes = new Uint8Array(fs.readFileSync(file)).buffer;
        const data = type === "int64" ? new BigInt64Array(bytes) : new Float32Array(bytes);
        return [name, new ort.Tensor(type, data, shape)];
      }),
    );
  const shapes = [];
  for (const feed of feeds) {
    const result = (await sessions[1].run(tensors(feed)))[sessions[1].outputNames[0]];
    fs.appendFileSync(output, result.data);
    shapes.push(result.dims);
  }
  const first = tensors(feeds[0]);
  const seconds = [];
  for (let round = 0; round < rounds; round++) {
    for (const session of sessions) {
      const start = process.cpuUsage();
      await session.run(first);
      seconds.push(process.cpuUsage(start).user / 1e6);
    }
  }
  console.log(JSON.stringify({ shapes, seconds }));
}

main(JSON.parse(fs.readFileSync(0)));
