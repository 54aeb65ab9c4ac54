// Print a folder's embeddings of some sentences, from transformers.js, as JSON.
// node transformers.mjs PACKAGES FOLDER DEVICE DTYPE SENTENCE...   (a DTYPE of "-" states none)
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const [packages, folder, device, dtype, ...sentences] = process.argv.slice(2);
const url = (file) => pathToFileURL(join(packages, "node_modules", file)).href;

async function inNode() {
  const library = await import(url("@huggingface/transformers/dist/transformers.node.mjs"));
  return [library, folder];
}

// The build for browsers, on its own WebAssembly runtime. It takes itself to be in one if the
// process is not Node's, and `fetch` then reads the folder, as a web server would.
async function inBrowser() {
  const runtime = await import(url("onnxruntime-web/dist/ort.webgpu.bundle.min.mjs"));
  const wasm = "onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify";
  runtime.env.wasm.wasmBinary = await readFile(new URL(url(`${wasm}.wasm`)));
  runtime.env.wasm.wasmPaths = { mjs: url(`${wasm}.mjs`) };
  runtime.env.wasm.numThreads = 1;
  Object.defineProperty(process, "release", { value: { name: "browser" } });
  const library = await import(url("@huggingface/transformers/dist/transformers.web.js"));
  library.env.allowLocalModels = true;
  library.env.localModelPath = "/models/";
  library.env.fetch = async (path) => {
    const file = join(folder, String(path).replace("/models/model/", ""));
    const content = await readFile(file).catch(() => null);
    const headers = { "content-length": String(content?.length ?? 0) };
    return new Response(content, { status: content ? 200 : 404, headers });
  };
  return [library, "model"];
}

const [library, name] = await (device === "wasm" ? inBrowser() : inNode());
library.env.allowRemoteModels = false;
const options = { session_options: { intraOpNumThreads: 1 }, ...(dtype === "-" ? {} : { dtype }) };
const embed = await library.pipeline("feature-extraction", name, options);
const embeddings = await embed(sentences, { pooling: "mean", normalize: true });
console.log(JSON.stringify(embeddings.tolist()));
