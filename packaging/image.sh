#!/bin/sh
# Usage: image.sh PROGRAMS ARCH VERSION > ARCHIVE
#
# Packs the programs in a directory as an image with no base. The archive is an OCI layout, with
# the manifest.json that `docker load` needs before Docker 25. The same programs give the same bytes.
set -eu
umask 022
programs=$1 architecture=$2 version=$3
name=localhost/holdfast:$version
oci=application/vnd.oci.image

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/root/bin" "$work/layout/blobs/sha256"
find -L "$programs" -maxdepth 1 -type f -perm -u+x -exec install -m755 -t "$work/root/bin" {} +
install -m644 "$(dirname "$0")/../LICENSE" "$work/root"
cd "$work"

pack() {
  tar --create --format=ustar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner "$@"
}

digest() {
  sha256sum < "$1" | cut -d ' ' -f 1
}

# Stores the file $1 as a blob, and prints the members of its descriptor, with the media type $2.
store() {
  cp "$1" "layout/blobs/sha256/$(digest "$1")"
  printf '"mediaType": "%s", "digest": "sha256:%s", "size": %d' "$2" "$(digest "$1")" "$(wc -c < "$1")"
}

pack --directory root LICENSE bin > layer
gzip --no-name --keep layer
layer=$(store layer.gz $oci.layer.v1.tar+gzip)

platform="\"architecture\": \"$architecture\", \"os\": \"linux\""
cat > config << END
{$platform,
 "config": {"Entrypoint": ["/bin/holdfast"], "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
  "Labels": {"org.opencontainers.image.version": "$version", "org.opencontainers.image.licenses": "MIT"}},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(digest layer)"]}}
END
config=$(store config $oci.config.v1+json)

cat > manifest << END
{"schemaVersion": 2, "mediaType": "$oci.manifest.v1+json", "config": {$config}, "layers": [{$layer}]}
END
manifest=$(store manifest $oci.manifest.v1+json)

cat > layout/index.json << END
{"schemaVersion": 2, "mediaType": "$oci.index.v1+json",
 "manifests": [{$manifest, "platform": {$platform},
  "annotations": {"io.containerd.image.name": "$name", "org.opencontainers.image.ref.name": "$name"}}]}
END
cat > layout/manifest.json << END
[{"Config": "blobs/sha256/$(digest config)", "RepoTags": ["$name"], "Layers": ["blobs/sha256/$(digest layer.gz)"]}]
END
echo '{"imageLayoutVersion": "1.0.0"}' > layout/oci-layout
pack --directory layout oci-layout index.json manifest.json blobs
