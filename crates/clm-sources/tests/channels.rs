//! Channels in real git repositories and in directories.
#![allow(clippy::unwrap_used)]

use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use clm_core::cluster::Cluster;
use clm_engine::ports::{ConfigSource, Kind};
use clm_engine::{Processes, Sources};
use clm_lab::Repository;
use clm_sources::{Directory, Git, GitOptions};

fn git(url: &Path, folder: &Path) -> Git {
    Git::new(
        url.to_str().unwrap(),
        GitOptions {
            workdir: folder.join("work"),
            ssh_key: None,
            processes: Processes::new(1, Duration::from_secs(60)),
        },
    )
}

#[tokio::test]
async fn branches_tags_and_commits_resolve_and_a_rewritten_commit_still_loads() {
    let folder = tempfile::tempdir().unwrap();
    let mut repository = Repository::new(&folder.path().join("channel")).await.unwrap();
    let first = repository.commit(&[]).await.unwrap();
    repository.git("tag --annotate --message release v1").await.unwrap();
    let second = repository.commit(&[]).await.unwrap();
    let source = git(&repository.path, folder.path());
    source.refresh().await.unwrap();
    let (head, tag) = (source.resolve("main").await.unwrap(), source.resolve("v1").await.unwrap());
    assert_eq!((&head.id, &tag.id, &tag.tree), (&second, &repository.git("rev-parse v1").await.unwrap(), &head.tree));
    assert_eq!(source.resolve(&first[..8]).await.unwrap().id, first);
    for name in ["absent", "--all", "main\nv1", "", "main:cluster", &"0".repeat(40)] {
        assert_eq!(source.resolve(name).await.unwrap_err().kind, Kind::Permanent, "{name}");
    }
    assert_eq!(source.resolve("main~0").await.unwrap().id, second);
    for expression in ["main^{/change}", "main@{u}", "@", "HEAD", "FETCH_HEAD", "v1..main"] {
        assert_eq!(source.resolve(expression).await.unwrap_err().kind, Kind::Permanent, "{expression}");
    }

    repository.git("reset --hard v1").await.unwrap();
    source.refresh().await.unwrap();
    assert_eq!(source.resolve("main").await.unwrap().id, first);
    std::fs::remove_dir_all(&repository.path).unwrap();
    assert_eq!(source.refresh().await.unwrap_err().kind, Kind::Transient);
    assert!(source.load(&second).await.unwrap().read("cluster/cluster.yaml").unwrap().is_some());
}

#[tokio::test]
async fn links_are_followed_within_the_channel_and_never_out_of_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut repository = Repository::new(&folder.path().join("channel")).await.unwrap();
    repository.write("shared/file", "inside");
    repository.commit(&[]).await.unwrap();
    std::fs::write(folder.path().join("secret"), "outside").unwrap();
    for (name, target) in [("in", "../shared/file"), ("dir", "../shared"), ("out", "../../secret"), ("loop", "loop")] {
        symlink(target, repository.path.join("cluster").join(name)).unwrap();
    }
    repository.git("add --all").await.unwrap();
    repository.git("commit --message links").await.unwrap();
    for source in
        [&git(&repository.path, folder.path()) as &dyn ConfigSource, &Directory::new(repository.path.clone(), None)]
    {
        source.refresh().await.unwrap();
        let tree = source.load(&source.resolve("main").await.unwrap().id).await.unwrap();
        assert_eq!(
            [tree.read("cluster/in"), tree.read("cluster/dir/file")],
            [Ok(Some(&b"inside"[..])), Ok(Some(&b"inside"[..]))]
        );
        assert!(tree.read("cluster/out").unwrap_err().contains("outside") && tree.read("cluster/loop").is_err());
    }
}

#[tokio::test]
async fn a_directory_is_named_by_its_content_and_an_earlier_state_outlasts_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let mut repository = Repository::new(&folder.path().join("channel")).await.unwrap();
    let open = |path: &Path| Directory::new(path.to_owned(), Some(folder.path().join("revisions")));
    let (source, mut ids) = (open(&repository.path), Vec::new());
    for release in ["a", "b", "a", "c"] {
        repository.commit(&[("release", release)]).await.unwrap();
        source.refresh().await.unwrap();
        ids.push(source.resolve("any").await.unwrap().id);
    }
    assert!(ids[0] == ids[2] && ids[0] != ids[1]);
    let tree = open(&repository.path).load(&ids[1]).await.unwrap();
    assert!(tree.read("cluster/config-defaults.yaml").unwrap().unwrap().ends_with(b"release: b\n"));
}

#[tokio::test]
async fn several_sources_are_versioned_together_and_each_can_be_overridden() {
    let folder = tempfile::tempdir().unwrap();
    let mut repository = Repository::new(&folder.path().join("channel")).await.unwrap();
    let (old, new) = (repository.commit(&[]).await.unwrap(), repository.commit(&[("release", "v2")]).await.unwrap());
    let sources = Sources(
        ["base", "extra"].map(|name| (name.to_owned(), Arc::new(git(&repository.path, folder.path())) as _)).into(),
    );
    let cluster = |value: &str| Cluster {
        channel: "main".into(),
        config_items: [("override_channel".into(), value.into())].into(),
        ..Cluster::default()
    };
    sources.refresh().await.unwrap();
    let revision = sources.resolve(&sources.track(&cluster("extra=main~1,unknown=x")).unwrap()).await.unwrap();
    assert_eq!(
        (revision.id.clone(), sources.load(&revision.id).await.unwrap().0.len()),
        (format!("base={new};extra={old}"), 2)
    );
    assert!(sources.track(&cluster("extra")).is_err());
}

#[tokio::test]
async fn milestones_are_the_commits_that_first_name_them() {
    let folder = tempfile::tempdir().unwrap();
    let (mut repository, mut commits) = (Repository::new(&folder.path().join("channel")).await.unwrap(), Vec::new());
    for text in
        ["{}", "milestone: 1.30", "{milestone: 1.30, removed_items: {a: b}}", "milestone: 1.31", "milestone: 1.30"]
    {
        repository.write("cluster/channel.yaml", text);
        commits.push(repository.commit(&[]).await.unwrap());
    }
    let sources = Sources(vec![("main".to_owned(), Arc::new(git(&repository.path, folder.path())))]);
    sources.refresh().await.unwrap();
    let head = sources.head("main").await.unwrap();
    let stops: Vec<_> = head.milestones.iter().map(|stop| (&stop.id, stop.milestone.as_str())).collect();
    assert_eq!((stops, head.revision.milestone.as_str()), (vec![(&commits[1], "1.30"), (&commits[3], "1.31")], "1.30"));
    assert_eq!(head.milestones[1], sources.resolve(&commits[3]).await.unwrap());
}

#[tokio::test]
async fn a_directory_keeps_the_revisions_that_are_needed_and_the_newest_and_deletes_the_rest() {
    let (channel, archive) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    std::fs::create_dir(channel.path().join("cluster")).unwrap();
    let mut ids = Vec::new();
    for number in 0..15 {
        std::fs::write(channel.path().join("cluster/file"), number.to_string()).unwrap();
        let source = Directory::new(channel.path().into(), Some(archive.path().into()));
        source.refresh().await.unwrap();
        ids.push(source.resolve("").await.unwrap().id);
    }
    let source = Directory::new(channel.path().into(), Some(archive.path().into()));
    source.keep_only(&[ids[2].clone()].into()).await.unwrap();
    let deleted: Vec<usize> = (0..15).filter(|at| !archive.path().join(&ids[*at]).exists()).collect();
    assert_eq!(deleted, [0, 3, 4]);
    assert!(source.descends_from(&ids[14], &ids[0]).await.unwrap());
    assert_eq!(source.log(&ids[2], None, 1).await.unwrap()[0].subject, "Changed cluster/file");
}

fn mirror_in(folder: &Path) -> std::path::PathBuf {
    let entries = std::fs::read_dir(folder.join("work")).unwrap().map(|entry| entry.unwrap().path());
    entries.into_iter().find(|path| path.is_dir()).unwrap()
}

#[tokio::test]
async fn a_damaged_mirror_is_made_again_whenever_it_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let mut repository = Repository::new(&folder.path().join("channel")).await.unwrap();
    repository.write("cluster/channel.yaml", "milestone: one");
    let head = repository.commit(&[]).await.unwrap();
    let mut files = ["HEAD", "config", "refs/heads/main"].map(str::to_owned).to_vec();
    for object in ["main", "main^{tree}", "main:cluster", "main:cluster/channel.yaml", "main:cluster/cluster.yaml"] {
        let id = repository.git(&format!("rev-parse {object}")).await.unwrap();
        files.push(format!("objects/{}/{}", &id[..2], &id[2..]));
    }
    for file in &files {
        for (content, is_fetched_first) in [(None, true), (Some(""), true), (Some("[damaged"), false)] {
            let source = git(&repository.path, folder.path());
            source.refresh().await.unwrap();
            let path = mirror_in(folder.path()).join(file);
            std::fs::remove_file(&path).unwrap();
            content.into_iter().for_each(|content| std::fs::write(&path, content).unwrap());
            let case = format!("{file} as {content:?}");
            if is_fetched_first {
                source.refresh().await.expect(&case);
            }
            let found = source.resolve("main").await.expect(&case);
            assert_eq!((&found.id, found.milestone.as_str()), (&head, "one"), "{case}");
            assert!(source.load(&head).await.expect(&case).read("cluster/cluster.yaml").unwrap().is_some());
            std::fs::remove_dir_all(mirror_in(folder.path())).unwrap();
        }
    }
}

#[tokio::test]
async fn a_fetch_that_fails_leaves_no_pack_and_costs_no_commit() {
    let folder = tempfile::tempdir().unwrap();
    let mut repository = Repository::new(&folder.path().join("channel")).await.unwrap();
    let head = repository.commit(&[]).await.unwrap();
    let source = git(&repository.path, folder.path());
    source.refresh().await.unwrap();
    let partial = mirror_in(folder.path()).join("objects/pack/tmp_pack_x");
    std::fs::write(&partial, "PACK").unwrap();
    std::fs::remove_dir_all(&repository.path).unwrap();
    assert!(source.refresh().await.is_err() && !partial.exists());
    assert_eq!(source.resolve("main").await.unwrap().id, head);
}

#[tokio::test]
async fn a_new_mirror_gets_a_commit_that_was_forced_away_but_not_as_a_channel() {
    let folder = tempfile::tempdir().unwrap();
    let mut repository = Repository::new(&folder.path().join("channel")).await.unwrap();
    let first = repository.commit(&[]).await.unwrap();
    let lost = repository.commit(&[("release", "lost")]).await.unwrap();
    repository.git(&format!("reset --hard {first}")).await.unwrap();
    let source = git(&repository.path, folder.path());
    source.refresh().await.unwrap();
    assert_eq!(source.resolve(&lost).await.unwrap_err().kind, Kind::Permanent);
    assert!(source.load(&lost).await.is_ok() && source.descends_from(&lost, &first).await.unwrap());
    assert_eq!(source.load(&"1".repeat(40)).await.err().unwrap().kind, Kind::Permanent);
}

#[tokio::test]
async fn a_branch_counts_before_a_tag_and_a_source_may_be_shallow_or_of_sha_256() {
    let folder = tempfile::tempdir().unwrap();
    let mut repository = Repository::new(&folder.path().join("channel")).await.unwrap();
    repository.commit(&[]).await.unwrap();
    repository.git("tag main").await.unwrap();
    let head = repository.commit(&[]).await.unwrap();
    let (shallow, long) = (folder.path().join("shallow"), folder.path().join("long"));
    let clone = format!("clone --depth 1 file://{} {}", repository.path.display(), shallow.display());
    repository.git(&clone).await.unwrap();
    let in_long = format!("--git-dir {}", long.display());
    repository
        .git(&format!("init --bare --object-format=sha256 --initial-branch=main {}", long.display()))
        .await
        .unwrap();
    for step in ["add cluster", "commit --message first"] {
        repository.git(&format!("{in_long} --work-tree . {step}")).await.unwrap();
    }
    let long_head = repository.git(&format!("{in_long} rev-parse main")).await.unwrap();
    for (path, head) in [(&repository.path, &head), (&shallow, &head), (&long, &long_head)] {
        let source = git(path, folder.path());
        source.refresh().await.and(source.refresh().await).unwrap();
        assert_eq!(source.resolve("main").await.unwrap().id, *head);
        assert!(source.load(head).await.is_ok() && source.milestones(head).await.is_ok());
    }
}
