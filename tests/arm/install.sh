#!/bin/sh
# Unpack QEMU, and a Python for Arm with onnxruntime, into a folder: install.sh FOLDER PYTHON
#
# It needs no root, and changes nothing outside that folder. It runs on Debian 12, and takes the
# packages from the mirror that the system's apt already uses.
set -eu
mkdir -p "$1/apt/lists/partial" "$1/debs"
folder=$(cd "$1" && pwd)
python=$2

mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | head -n 1)
if [ -z "$mirror" ]; then
    echo "The tests for Arm need Debian 12 (bookworm) among apt's sources. Run them on it." >&2
    exit 2
fi

# The QEMU of Debian 12 itself crashes in onnxruntime, so it comes from the backports.
cat > "$folder/apt/sources.list" <<END
deb [arch=arm64] $mirror bookworm main
deb [arch=$(dpkg --print-architecture)] $mirror bookworm-backports main
END
private_apt() {
    apt-get -qq -o Dir::Etc::SourceList="$folder/apt/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$folder/apt/lists" -o Dir::State::Status=/dev/null \
        -o Dir::Cache="$folder/apt" -o APT::Architectures::=arm64 "$@"
}
private_apt update
libraries="libc6 libgcc-s1 libstdc++6 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 libuuid1"
interpreter="python3.11-minimal libpython3.11-minimal libpython3.11-stdlib"
(cd "$folder/debs" && private_apt download qemu-user $(printf '%s:arm64 ' $libraries $interpreter))
for package in "$folder"/debs/*.deb; do
    dpkg --extract "$package" "$folder/root"
done

# The same onnxruntime as on this machine, so that only the processor differs.
release=$("$python" -c "from importlib.metadata import version; print(version('onnxruntime'))")
"$python" -m pip install --quiet --upgrade --no-deps --only-binary :all: --target "$folder/site" \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --python-version 3.11 \
    "onnxruntime==$release" numpy
rm -r "$folder/apt" "$folder/debs"
