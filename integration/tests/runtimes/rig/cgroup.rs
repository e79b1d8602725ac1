//! A cgroup to serve as the root for one system. Runtimes make `/nomad`, `/docker` and
//! `/k8s.io` at whatever root they see, so systems that shared one would collide.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, thread};

use holdfast_integration::Missing;

const CGROUP_FS: &str = "/sys/fs/cgroup";

/// A directory in each hierarchy. Drop it after its processes have ended.
pub struct Cgroup {
    members: Vec<Member>,
}

struct Member {
    hierarchy: Hierarchy,
    root: PathBuf,
    /// Where new processes go.
    entrance: PathBuf,
}

struct Hierarchy {
    mount_point: String,
    kind: String,
    options: String,
}

impl Cgroup {
    pub fn create() -> Result<Self, Missing> {
        Self::try_create().map_err(|error| Missing::new("writable cgroups", error))
    }

    fn try_create() -> io::Result<Self> {
        let uuid = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
        let name = format!("holdfast-test-{}", uuid.trim());
        let mut cgroup = Self {
            members: Vec::new(),
        };
        for hierarchy in Hierarchy::mounted()? {
            let parent = hierarchy.parent()?;
            let dir = parent.join(&name);
            let is_v1_cpuset = hierarchy.has("cpuset");
            fs::create_dir(&dir)?;
            cgroup.members.push(Member {
                hierarchy,
                root: dir.clone(),
                entrance: dir.clone(),
            });
            // It starts with no processors, and takes no process until it has some.
            if is_v1_cpuset {
                for setting in ["cpuset.cpus", "cpuset.mems"] {
                    fs::write(dir.join(setting), fs::read(parent.join(setting))?)?;
                }
            }
        }
        Ok(cgroup)
    }

    /// Shell commands by which a process moves here from the machine's own cgroups.
    pub fn join_script(&self) -> String {
        let join =
            |member: &Member| format!("echo 0 >'{}/cgroup.procs'\n", member.entrance.display());
        self.members.iter().map(join).collect()
    }

    /// Shell commands that, in new cgroup and mount namespaces, show this cgroup as the root.
    pub fn mount_script(&self) -> String {
        let remount = |member: &Member| {
            let Hierarchy {
                mount_point,
                kind,
                options,
            } = &member.hierarchy;
            format!("umount {mount_point}; mount -t {kind} -o {options} cgroup {mount_point}\n")
        };
        self.members.iter().map(remount).collect()
    }

    /// Moves the processes into a leaf, where [`Self::join_script`] leads from now on.
    /// Version 2 hands controllers down only from a cgroup that has no processes.
    pub fn vacate_root(&mut self) -> io::Result<()> {
        for member in &mut self.members {
            if member.hierarchy.kind == "cgroup2" {
                member.entrance = member.root.join("init.scope");
                fs::create_dir(&member.entrance)?;
                for pid in fs::read_to_string(member.root.join("cgroup.procs"))?.lines() {
                    fs::write(member.entrance.join("cgroup.procs"), pid)?;
                }
            }
        }
        Ok(())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for Member { root: dir, .. } in &self.members {
            // A cgroup stays busy for a moment after its last process has been reaped.
            let removed = (0..300).any(|_| {
                let removed = remove_tree(dir).is_ok();
                if !removed {
                    thread::sleep(Duration::from_millis(100));
                }
                removed
            });
            assert!(removed || thread::panicking(), "{} stays", dir.display());
        }
    }
}

/// A cgroup's files cannot be removed, and go with their directory.
fn remove_tree(dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(dir)
}

impl Hierarchy {
    fn mounted() -> io::Result<Vec<Self>> {
        let parse = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, mount_point, kind @ ("cgroup" | "cgroup2"), options, ..] => Some(Self {
                mount_point: mount_point.to_owned(),
                kind: kind.to_owned(),
                options: options.to_owned(),
            }),
            _ => None,
        };
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        let hierarchies = mounts.lines().filter_map(parse);
        let usual = hierarchies.filter(|hierarchy| hierarchy.mount_point.starts_with(CGROUP_FS));
        Ok(usual.collect())
    }

    fn has(&self, controller: &str) -> bool {
        self.options.split(',').any(|option| option == controller)
    }

    /// The test's own cgroup, so that its limits still hold. In version 2 that one has
    /// processes, and so no controllers to hand down: there, the top of the hierarchy.
    fn parent(&self) -> io::Result<PathBuf> {
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let path = own.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').all(|c| self.has(c)).then_some(path)
        });
        let top = Path::new(&self.mount_point);
        let nested = path.map(|path| top.join(path)).filter(|dir| dir.is_dir());
        Ok(nested.unwrap_or_else(|| top.to_owned()))
    }
}
