//! The files in `conflist/`, under the real `cnitool`.

use std::fs;

use holdfast_integration::*;
use serde_json::json;

#[test]
fn cnitool_runs_add_check_and_del_on_every_example() {
    let cnitool = need!(tools::CNITOOL.get());
    let examples = fs::read_dir(tools::workspace().join("conflist")).unwrap();
    let mut files: Vec<_> = examples.map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|e| e == "conflist"));
    assert!(!files.is_empty());

    for file in files {
        let host = need!(Host::new());

        // The second link that some of them name, and its router.
        host.sh("ip link add eth1 up type veth peer name eth1.far
                 ip address add 198.51.100.1/24 dev eth1.far
                 ip link set eth1.far up");
        let network = Network::example(file.file_stem().unwrap().to_str().unwrap());
        // As on a host that also runs Docker.
        host.drop_forwarding();
        host.write("/run/net.d/example.conflist", fs::read(&file).unwrap());
        let container = host.container("web");
        container.serve(SERVED_PORT);
        let attachment = Attachment::new(&network, "web").port(8080, 80);

        let run = |verb: &str| {
            let output = host
                .command(cnitool.program("cnitool"))
                .args([verb, network.name(), &attachment.netns])
                .env("NETCONFPATH", "/run/net.d")
                .env("CNI_PATH", CNI_PATH)
                .env("CAP_ARGS", json!(attachment.capabilities).to_string())
                .output()
                .unwrap();
            assert!(output.status.success(), "{verb} of {file:?}: {output:?}");
            output.stdout
        };
        let result = CniResult(serde_json::from_slice(&run("add")).unwrap());
        let mut workload = Workload {
            container,
            attachment: attachment.clone(),
        };
        workload.attachment.result = Some(result);
        if network.0.to_string().contains("portmap") {
            host.assert_works(&workload);
        } else {
            host.assert_reaches((workload.result().ipv4(), SERVED_PORT), "web");
        }
        run("check");
        run("del");
        host.sh("exec ip link delete eth1");
        host.assert_clean();
    }
}
