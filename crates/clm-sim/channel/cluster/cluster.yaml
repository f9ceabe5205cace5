Resources:
  NodeSecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Nodes of {{ .Cluster.LocalID }}
  ApiBalancer:
    Type: AWS::ElasticLoadBalancing::LoadBalancer
  Targets:
    Type: AWS::ElasticLoadBalancingV2::TargetGroup
Outputs:
  NodeSecurityGroup:
    Value: !Ref NodeSecurityGroup
  ApiBalancer:
    Value: !Ref ApiBalancer
  Targets:
    Value: !Ref Targets
