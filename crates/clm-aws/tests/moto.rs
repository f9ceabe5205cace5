//! The adapter against moto, which is other people's reading of AWS, wherever that is faithful.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;
use std::time::Duration;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::SharedCredentialsProvider;
use clm_aws::{Aws, AwsOptions};
use clm_core::Strings;
use clm_core::cluster::Cluster;
use clm_core::eks::EksState;
use clm_core::eks::node_groups::Image;
use clm_core::roll::groups::{GroupChange, Ledger};
use clm_core::stack::{Condition, Effect};
use clm_engine::ports::{Cloud, Kind, Proposal, Provider, StackStep, Submission, Template};
use clm_lab::programs::{free_port, serve};

const REGION: &str = "eu-central-1";

struct Moto {
    cloud: Arc<dyn Cloud>,
    config: SdkConfig,
    _server: (tokio::process::Child, tempfile::TempDir),
}

/// Through a role in another account than moto's own.
async fn start() -> Moto {
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let server = serve("moto_server", folder.path(), &format!("-H 127.0.0.1 -p {port}")).unwrap();
    clm_lab::eventually("moto", async || Ok(tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()))
        .await
        .unwrap();
    // With a region and credentials given, the SDK looks for neither, and so never asks for instance metadata.
    let credentials = SharedCredentialsProvider::new(Credentials::new("dummy", "dummy", None, None, "test"));
    let loader =
        aws_config::defaults(BehaviorVersion::latest()).region(Region::new(REGION)).credentials_provider(credentials);
    let config = loader.endpoint_url(format!("http://localhost:{port}")).load().await;
    let cluster =
        Cluster { infrastructure_account: "aws:111111111111".into(), region: REGION.into(), ..Cluster::default() };
    let options = |role: Option<&str>| AwsOptions {
        role: role.map(str::to_owned),
        attempts: 2,
        longest_pause: Duration::from_secs(1),
    };
    let refusal = Aws::with_config(options(None), config.clone()).open(&cluster).await.err().unwrap();
    assert!(refusal.message.contains("the credentials are for account 123456789012"));
    Aws::with_config(options(Some("clm")), config.clone()).open(&cluster).await.unwrap();
    let own = Cluster { infrastructure_account: "aws:123456789012".into(), ..cluster };
    Moto {
        cloud: Aws::with_config(options(Some("clm")), config.clone()).open(&own).await.unwrap(),
        config,
        _server: (server, folder),
    }
}

#[tokio::test]
async fn storage_keys_and_discovery() {
    let Moto { cloud, config, _server } = start().await;
    assert!(!cloud.has_object("bucket", "a/b").await.unwrap());
    for _ in 0..2 {
        cloud.ensure_bucket("bucket").await.unwrap();
    }
    cloud.put_object("bucket", "a/b", b"text").await.unwrap();
    assert!(cloud.has_object("bucket", "a/b").await.unwrap());

    let kms = aws_sdk_kms::Client::new(&config);
    let key = kms.create_key().send().await.unwrap().key_metadata.unwrap();
    kms.create_alias().alias_name("alias/etcd-cluster").target_key_id(key.key_id()).send().await.unwrap();
    let arn = cloud.key_arn("alias/etcd-cluster").await.unwrap();
    assert_eq!(cloud.decrypt(&cloud.encrypt(&arn, b"hunter2").await.unwrap()).await.unwrap().expose(), "hunter2");
    assert_eq!(cloud.key_arn("alias/none").await.unwrap_err().kind, Kind::Permanent);

    let network = cloud.network(&Strings::new()).await.unwrap();
    assert!(
        network.zones.len() == 3
            && network.subnets.len() == 3
            && network.vpc.is_default
            && cloud.sick_zones().await.unwrap().is_empty()
    );
    let found = cloud.instance_type("m6gd.large").await.unwrap();
    assert_eq!(
        (found.vcpu, found.memory, found.storage_device_size, found.architecture.as_str()),
        (2, 8 << 30, 118_000_000_000, "arm64")
    );
    assert!(cloud.image("1", "none").await.unwrap_err().message.contains("0 images match"));
    assert!(cloud.control_plane("none").await.unwrap().is_none() && cloud.certificates().await.unwrap().is_empty());
}

#[tokio::test]
async fn stacks_change_sets_and_groups() {
    let Moto { cloud, _server, .. } = start().await;
    let template = "
Resources:
  Launch:
    Type: AWS::EC2::LaunchTemplate
    Properties: {LaunchTemplateName: launch, LaunchTemplateData: {ImageId: ami-12c6146b, InstanceType: m5.large}}
  Group:
    Type: AWS::AutoScaling::AutoScalingGroup
    Properties:
      {MinSize: 2, MaxSize: 3, DesiredCapacity: 2, AvailabilityZones: [eu-central-1a], LaunchTemplate: {LaunchTemplateName: launch, Version: '1'}}
Outputs: {Answer: {Value: '42'}}
";
    assert_eq!(cloud.stack("pool").await.unwrap(), None);
    cloud.ensure_bucket("bucket").await.unwrap();
    cloud.put_object("bucket", "pool.template", template.as_bytes()).await.unwrap();
    let tags = Strings::from([("NodePool".into(), "workers".into())]);
    let submission = Submission {
        stack: "pool",
        template: Template::Stored { bucket: "bucket", key: "pool.template" },
        tags: &tags,
        token: "first",
    };
    let id = cloud.create(submission).await.unwrap();
    let stack = cloud.stack(&id).await.unwrap().unwrap();
    assert_eq!((stack.condition(), &stack.tags, stack.outputs["Answer"].as_str()), (Condition::Working, &tags, "42"));
    assert_eq!((cloud.template(&id).await.unwrap().as_str(), cloud.all_stacks().await.unwrap().len()), (template, 1));

    let name = cloud.stack_groups(&id).await.unwrap()["Group"].clone();
    let read = async || cloud.groups(&[name.clone(), "absent".to_owned()]).await.unwrap().remove(0);
    let ledger = Ledger { serial: 1, surge: 1, ..Ledger::default() };
    let instance = read().await.instances[0].id.clone();
    for change in [
        GroupChange::Record(ledger.clone()),
        GroupChange::SetBounds { min: Some(1), max: Some(4) },
        GroupChange::Terminate { instance, decrement: true },
    ] {
        cloud.change(&name, &change).await.unwrap();
    }
    let group = read().await;
    assert_eq!((group.min, group.desired, group.max, group.instances.len(), group.ledger), (1, 1, 4, 1, ledger));
    cloud.change(&name, &GroupChange::Record(Ledger::default())).await.unwrap();
    assert!(read().await.ledger.is_empty());

    let larger =
        template.replace("Resources:", "Resources:\n  Queue: {Type: AWS::SQS::Queue, Properties: {QueueName: queue}}");
    let change_set =
        cloud.propose(Submission { template: Template::Inline(&larger), token: "second", ..submission }).await.unwrap();
    let Proposal::Ready(changes) = cloud.proposal(&change_set).await.unwrap() else { panic!("it is not ready") };
    assert!(changes.iter().any(|change| change.logical_id == "Queue" && change.effect == Effect::Add));
    cloud.step(&id, StackStep::Execute { change_set: &change_set }, "third").await.unwrap();
    assert_eq!(cloud.proposal(&change_set).await.unwrap(), Proposal::Taken);
}

#[tokio::test]
async fn instances_volumes_and_interfaces_are_found_by_their_exact_tag() {
    use aws_sdk_ec2::types::{InstanceType, ResourceType, Tag, TagSpecification};
    let Moto { cloud, config, _server } = start().await;
    let (ec2, subnet) =
        (aws_sdk_ec2::Client::new(&config), cloud.network(&Strings::new()).await.unwrap().subnets.remove(0));
    for name in ["blue", "blue-2"] {
        let tags = |kind| {
            TagSpecification::builder()
                .resource_type(kind)
                .tags(Tag::builder().key("cluster").value(name).build())
                .build()
        };
        let launch = ec2
            .run_instances()
            .image_id("ami-12c6146b")
            .instance_type(InstanceType::M5Large)
            .min_count(1)
            .max_count(1)
            .user_data("Ym9vdA==");
        launch.tag_specifications(tags(ResourceType::Instance)).send().await.unwrap();
        ec2.create_volume()
            .availability_zone(&subnet.zone)
            .size(1)
            .tag_specifications(tags(ResourceType::Volume))
            .send()
            .await
            .unwrap();
        ec2.create_network_interface()
            .subnet_id(&subnet.id)
            .tag_specifications(tags(ResourceType::NetworkInterface))
            .send()
            .await
            .unwrap();
    }
    let tag = |name: &str| Strings::from([("cluster".into(), name.into())]);
    let [machine] = &cloud.machines(&tag("blue")).await.unwrap()[..] else { panic!("there is one") };
    assert_eq!((cloud.user_data(&machine.id).await.unwrap(), &machine.tags), (b"boot".to_vec(), &tag("blue")));
    cloud.terminate(&machine.id).await.unwrap();
    assert!(cloud.machines(&tag("blue")).await.unwrap().is_empty() && cloud.machines(&tag("blue*")).await.is_err());
    for kind in [clm_engine::ports::Loose::Volume, clm_engine::ports::Loose::Interface] {
        let [(clm_core::remnants::Tagged { id, .. }, true)] =
            &cloud.loose_things(kind, &tag("blue")).await.unwrap()[..]
        else {
            panic!("there is one, and it is free")
        };
        for _ in 0..2 {
            cloud.discard(kind, id).await.unwrap();
        }
        assert_eq!(
            (
                cloud.loose_things(kind, &tag("blue")).await.unwrap().len(),
                cloud.loose_things(kind, &tag("blue-2")).await.unwrap().len()
            ),
            (0, 1)
        );
    }
}

#[tokio::test]
async fn eks_clusters_node_groups_tagged_groups_and_subnets() {
    use aws_sdk_autoscaling::types::{LaunchTemplateSpecification, Tag};
    use aws_sdk_ec2::types::{InstanceType, RequestLaunchTemplateData};
    let Moto { cloud, config, _server } = start().await;
    let (eks, role) = (aws_sdk_eks::Client::new(&config), "arn:aws:iam::123456789012:role/eks");
    let subnet = cloud.network(&Strings::new()).await.unwrap().subnets.remove(0).id;
    let network = aws_sdk_eks::types::VpcConfigRequest::builder().subnet_ids(&subnet).build();
    let cluster = eks.create_cluster().name("blue").version("1.33").role_arn(role).resources_vpc_config(network);
    cluster.tags("env", "test").send().await.unwrap();
    let group = eks.create_nodegroup().cluster_name("blue").nodegroup_name("main").node_role(role).subnets(&subnet);
    group.version("1.33").send().await.unwrap();

    assert_eq!(cloud.cluster_names().await.unwrap(), ["blue"]);
    let cluster = cloud.eks_cluster("blue").await.unwrap().unwrap();
    assert_eq!(
        (cluster.version.minor, cluster.health.state, cluster.tags["env"].as_str()),
        (33, EksState::Active, "test")
    );
    assert_eq!(cloud.node_group_names("blue").await.unwrap(), ["main"]);
    let group = cloud.node_group("blue", "main").await.unwrap().unwrap();
    assert_eq!((group.version.minor, group.image, group.desired), (33, Image::Amazon, 2));
    assert_eq!(
        (cloud.eks_cluster("none").await.unwrap(), cloud.node_group("blue", "none").await.unwrap()),
        (None, None)
    );

    let data =
        RequestLaunchTemplateData::builder().image_id("ami-12c6146b").instance_type(InstanceType::M5Large).build();
    let ec2 = aws_sdk_ec2::Client::new(&config);
    ec2.create_launch_template().launch_template_name("launch").launch_template_data(data).send().await.unwrap();
    for name in ["blue", "blue-2"] {
        let request = aws_sdk_autoscaling::Client::new(&config)
            .create_auto_scaling_group()
            .auto_scaling_group_name(name)
            .launch_template(LaunchTemplateSpecification::builder().launch_template_name("launch").version("1").build())
            .vpc_zone_identifier(&subnet)
            .tags(Tag::builder().key(format!("kubernetes.io/cluster/{name}")).value("owned").build());
        request.min_size(1).max_size(1).send().await.unwrap();
    }
    let tagged = cloud.groups_with_tag("kubernetes.io/cluster/blue").await.unwrap();
    assert_eq!(Vec::from_iter(tagged.keys()), ["blue"]);
    let instance = cloud.groups(&["blue".to_owned()]).await.unwrap().remove(0).instances.remove(0).id;
    let [used] = &cloud.subnets_of(std::slice::from_ref(&instance)).await.unwrap()[..] else { panic!("there is one") };
    assert!(used.free_addresses > 4000 && used.instances == [instance].into());
}
